# `make plugin` builds the provider for ONNX Runtime, which alone needs that project's headers.
#   ORT_INCLUDE=DIR    the folder of onnxruntime_c_api.h, from release 1.24 or later. By default an installed package's
#   CONDA=PROGRAM      fetches conda-forge's package if there is none: micromamba, mamba or conda

CONDA ?= micromamba
FETCHED_ORT := $(BUILD)/onnxruntime
ORT_FOLDERS := $(foreach prefix,$(CONDA_PREFIX) /usr/local /usr $(FETCHED_ORT), \
                         $(prefix)/include/onnxruntime $(prefix)/include/onnxruntime/core/session)
ORT_INCLUDE ?= $(patsubst %/,%,$(dir $(firstword $(wildcard $(ORT_FOLDERS:=/onnxruntime_ep_c_api.h)))))
ORT_HEADERS := $(or $(ORT_INCLUDE),$(FETCHED_ORT)/include/onnxruntime/core/session)
ORT_CPPFLAGS := -isystem $(ORT_HEADERS)

PLUGIN := $(BUILD)/lib/libonnxfuse_ep.so
PLUGIN_OBJECTS := $(patsubst %.c,$(BUILD)/obj/%.o,$(sort $(wildcard plugin/*.c)))

$(FETCHED_ORT)/include/onnxruntime/core/session/onnxruntime_ep_c_api.h:
	$(CONDA) create --quiet --yes --prefix $(abspath $(FETCHED_ORT)) --override-channels --channel conda-forge --no-deps \
	    'onnxruntime-cpp=1.24.2=*cpu*'

$(PLUGIN_OBJECTS): PROJECT_CPPFLAGS += $(ORT_CPPFLAGS)
$(PLUGIN_OBJECTS): | $(ORT_HEADERS)/onnxruntime_ep_c_api.h

$(PLUGIN): $(PLUGIN_OBJECTS) $(CORE_ARCHIVE)
	@mkdir -p $(@D)
	$(CC) -shared $(SANITIZER_FLAGS) $(LDFLAGS) -Wl,--exclude-libs=ALL,--no-undefined,-z,nodelete,-rpath,'$$ORIGIN' $^ $(LIBRARY_LIBS) -o $@

.PHONY: plugin ort-headers
plugin: $(PLUGIN) $(CUDA_LIBRARY)
ort-headers: $(ORT_HEADERS)/onnxruntime_ep_c_api.h
	@echo $(ORT_HEADERS)

# Wherever the headers are at hand, the installation and the Python package have the plug-in too.
install python-package: $(if $(ORT_INCLUDE),$(PLUGIN))
wheel tidy: ort-headers
