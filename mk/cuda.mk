# Compiles kernels/**/*.cu. A file that serves only some chips sets its own CUDA_ARCHITECTURES.

NVCC ?= nvcc
NVCCFLAGS ?= -O3
CUDA_HOME ?= $(abspath $(dir $(realpath $(shell command -v $(NVCC))))..)
CUDA_CPPFLAGS = -isystem $(CUDA_HOME)/include
CUDA_LIBS = -L$(CUDA_HOME)/lib64 -l:libcudart_static.a -lstdc++ -lm -ldl -lrt -pthread

SM_75 := -gencode=arch=compute_75,code=sm_75
SM_80 := -gencode=arch=compute_80,code=sm_80
SM_90A := -gencode=arch=compute_90a,code=sm_90a
# Later chips compile this when they load it.
PTX_80 := -gencode=arch=compute_80,code=compute_80
CUDA_ARCHITECTURES = $(SM_75) $(SM_80) $(SM_90A) $(PTX_80)

KERNEL_SOURCES := $(sort $(wildcard kernels/*.cu kernels/*/*.cu))
KERNEL_OBJECTS := $(KERNEL_SOURCES:%.cu=$(BUILD)/obj/%.o)
PROJECT_NVCCFLAGS := -std=c++17 -I. -Xcompiler=-fPIC,-fvisibility=hidden,-fno-exceptions,-Wall,-Wextra \
                     $(if $(WERROR),-Werror=all-warnings)

$(BUILD)/obj/%.o: %.cu
	@mkdir -p $(@D)
	$(NVCC) $(PROJECT_NVCCFLAGS) $(NVCCFLAGS) $(CUDA_ARCHITECTURES) -MMD -MP -c $< -o $@
