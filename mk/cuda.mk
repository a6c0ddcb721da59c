# The CUDA back end, a shared object. A kernel file that serves only some chips sets its own CUDA_ARCHITECTURES.
#   BLACKWELL=    leave out the machine code for those chips, which builds sooner

NVCC ?= nvcc
NVCCFLAGS ?= -O3
CUDA_HOME ?= $(abspath $(dir $(realpath $(shell command -v $(NVCC))))..)
CUDA_CPPFLAGS = -isystem $(CUDA_HOME)/include
CUDA_LIBS = -L$(CUDA_HOME)/lib64 -L$(CUDA_HOME)/lib -l:libcudart_static.a -lstdc++ -lm -ldl -lrt -pthread

comma := ,
SM_75 := -gencode=arch=compute_75,code=sm_75
SM_80 := -gencode=arch=compute_80,code=sm_80
SM_90A := -gencode=arch=compute_90a,code=sm_90a
# Later chips compile this when they load it, but for those that the toolkit can compile it for now.
BLACKWELL ?= $(filter sm_100 sm_120,$(if $(filter 1,$(CUDA)),$(shell $(NVCC) --list-gpu-code)))
PTX_80 := $(addprefix -gencode=arch=compute_80$(comma)code=,compute_80 $(BLACKWELL))
CUDA_ARCHITECTURES = $(SM_75) $(SM_80) $(SM_90A) $(PTX_80)

KERNEL_SOURCES := $(sort $(wildcard kernels/*.cu kernels/*/*.cu))
KERNEL_OBJECTS := $(KERNEL_SOURCES:%.cu=$(BUILD)/obj/%.o)
PROJECT_NVCCFLAGS := -std=c++17 -I. -Xcompiler=-fPIC,-fvisibility=hidden,-fno-exceptions,-Wall,-Wextra \
                     $(if $(WERROR),-Werror=all-warnings)

$(BUILD)/obj/%.o: %.cu
	@mkdir -p $(@D)
	$(NVCC) $(PROJECT_NVCCFLAGS) $(NVCCFLAGS) $(CUDA_ARCHITECTURES) -MMD -MP -c $< -o $@

$(BUILD)/obj/kernels/attention.o: CUDA_ARCHITECTURES = $(PTX_80)
$(patsubst %,$(BUILD)/obj/kernels/%_sm90.o,matvec product coded/stream coded/tiled): CUDA_ARCHITECTURES = $(SM_90A)

CUDA_HOST_OBJECTS := $(patsubst %.c,$(BUILD)/obj/%.o,$(sort $(wildcard runtime/cuda_device/*.c)))
$(CUDA_HOST_OBJECTS): PROJECT_CPPFLAGS += $(CUDA_CPPFLAGS)

ifeq ($(CUDA),1)
CUDA_LIBRARY := $(BUILD)/lib/libonnxfuse_cuda.so

# The toolkit's folder is searched after LD_LIBRARY_PATH, so a machine with cuBLASLt elsewhere can name it there.
# In the Python package, the last folder is where pip puts it.
$(CUDA_LIBRARY): $(CUDA_HOST_OBJECTS) $(KERNEL_OBJECTS) $(BUILD)/obj/graph/error.o
	@mkdir -p $(@D)
	$(CC) -shared $(SANITIZER_FLAGS) $(LDFLAGS) -Wl,--exclude-libs=ALL,--no-undefined,--enable-new-dtags \
	    -Wl,-rpath,$(CUDA_HOME)/lib64:$(CUDA_HOME)/lib:/usr/local/cuda/lib64:'$$ORIGIN/../../nvidia/cu13/lib' $^ $(CUDA_LIBS) -lcublasLt -o $@

all: $(CUDA_LIBRARY)
endif

# These need a GPU to run. One process serves all cases, since each start of CUDA takes a second.
OPERATOR_TEST := $(BUILD)/tests/gpu/test_operators
OPERATOR_TEST_SOURCES := tests/gpu/operators/test_operators.c tests/unit/main.c tests/unit/runtime/cases.c \
                         tests/unit/runtime/judge.c tests/unit/runtime/script.c
WITH_CUDA_LIBRARY = CK_FORK=no LD_LIBRARY_PATH=$(abspath $(BUILD)/lib):$$LD_LIBRARY_PATH

$(OPERATOR_TEST): $(OPERATOR_TEST_SOURCES:%.c=$(BUILD)/obj/%.o) $(CORE_ARCHIVE)
	@mkdir -p $(@D)
	$(CC) $(SANITIZER_FLAGS) $(LDFLAGS) $^ $(CHECK_LIBS) $(PROJECT_LIBS) -o $@

.PHONY: test-gpu-operators bench-gpu-models bench-gpu-families
test-gpu: test-gpu-operators
test-gpu-operators: $(OPERATOR_TEST) $(CUDA_LIBRARY)
	$(WITH_CUDA_LIBRARY) $<
	$(WITH_CUDA_LIBRARY) $(COMPUTE_SANITIZER) --error-exitcode 1 --report-api-errors no --tool memcheck \
	    --kernel-name kns=kernels --kernel-name kns=attention $<

BENCH_MODELS ?= bert-base llama-1b llama-8b
BENCH_FOLDER ?= $(BUILD)/models/fp16

$(BENCH_FOLDER)/%/model.onnx:
	python3 -m models.benchmark $* --dtype fp16 --folder $(BENCH_FOLDER) --no-weights

bench-gpu: bench-gpu-models bench-gpu-families
bench-gpu-families: all
	PYTHONPATH=python LD_LIBRARY_PATH=$(BUILD)/lib:$$LD_LIBRARY_PATH \
	    python3 -m bench.families $(BENCH_FOLDER)/families --bin $(BUILD)/bin

bench-gpu-models: all $(BENCH_MODELS:%=$(BENCH_FOLDER)/%/model.onnx)
	python3 -m bench.models $(BENCH_MODELS) --bin $(BUILD)/bin --folder $(BENCH_FOLDER)
