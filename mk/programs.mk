# libonnxfuse and the two programs. The programs link the static library, so they see only the public interface.

VERSION := $(shell sed -n 's/^.define ONNXFUSE_VERSION "\(.*\)"/\1/p' include/onnxfuse.h)
SONAME := libonnxfuse.so.0
OBJCOPY ?= objcopy

STATIC_LIBRARY := $(BUILD)/lib/libonnxfuse.a
SHARED_LIBRARY := $(BUILD)/lib/$(SONAME)
PROGRAMS := $(BUILD)/bin/onnx-fuse $(BUILD)/bin/onnx-run

API_OBJECTS := $(filter $(BUILD)/obj/api/%,$(CORE_OBJECTS))
LIBRARY_OBJECT := $(BUILD)/obj/onnxfuse.o
# Debian's archives of these libraries are not position-independent.
LIBRARY_LIBS := $(patsubst -l:lib%.a,-l%,$(PROJECT_LIBS))

# The report's style sheet and script, as the bytes of a C string.
$(BUILD)/generated/api/%.inc: api/%
	@mkdir -p $(@D)
	{ od -An -v -tu1 $< | sed 's/[0-9][0-9]*/&,/g'; echo 0; } > $@

$(BUILD)/obj/api/report/page.o: $(BUILD)/generated/api/report/page.css.inc $(BUILD)/generated/api/report/page.js.inc

# One object in which every name but the public ones is local, so that the static library clashes with nothing.
$(LIBRARY_OBJECT): $(API_OBJECTS) $(CORE_ARCHIVE)
	$(CC) -r -nostdlib -Wl,--force-group-allocation $^ -o $@
	$(OBJCOPY) --wildcard --keep-global-symbol='onnxfuse_*' $@

$(STATIC_LIBRARY): $(LIBRARY_OBJECT)
	@mkdir -p $(@D)
	@rm -f $@
	$(AR) qcs $@ $^

$(SHARED_LIBRARY): $(LIBRARY_OBJECT)
	@mkdir -p $(@D)
	$(CC) -shared $(SANITIZER_FLAGS) $(LDFLAGS) -Wl,-soname,$(SONAME),-rpath,'$$ORIGIN' $^ $(LIBRARY_LIBS) -o $@
	ln -sf $(SONAME) $(@D)/libonnxfuse.so

cli_objects = $(patsubst %,$(BUILD)/obj/cli/%.o,$(1))

$(BUILD)/bin/onnx-fuse: $(call cli_objects,onnx_fuse command progress)
$(BUILD)/bin/onnx-run: $(call cli_objects,onnx_run command model_session generate bench)

$(PROGRAMS): $(STATIC_LIBRARY)
	@mkdir -p $(@D)
	$(CC) $(SANITIZER_FLAGS) $(LDFLAGS) $(filter %.o,$^) $(STATIC_LIBRARY) $(PROJECT_LIBS) -o $@

.PHONY: programs libraries
programs: $(PROGRAMS)
libraries: $(STATIC_LIBRARY) $(SHARED_LIBRARY) $(CUDA_LIBRARY)
all: programs libraries
