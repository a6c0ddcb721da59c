# Compiles the C sources into one internal archive, which the library and the unit tests link.

WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wformat=2 -Wvla \
            -Wno-missing-field-initializers $(if $(WERROR),-Werror)
SANITIZER_FLAGS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)
PROJECT_CPPFLAGS := -I. -Iinclude -I$(BUILD)/generated -D_GNU_SOURCE
PROJECT_CFLAGS := -std=c11 -fPIC -fvisibility=hidden -pthread $(WARNINGS) $(SANITIZER_FLAGS)
# Static, so that the programs run on machines that lack these libraries.
PROJECT_LIBS := -l:libprotobuf-c.a -l:libjansson.a -lm -ldl -pthread

CORE_FOLDERS := graph proto ops simplify optimizer runtime api
CORE_SOURCES := $(sort $(filter-out runtime/cuda_device/%,$(wildcard $(CORE_FOLDERS:=/*.c) $(CORE_FOLDERS:=/*/*.c))))
CORE_OBJECTS := $(CORE_SOURCES:%.c=$(BUILD)/obj/%.o)
CORE_ARCHIVE := $(BUILD)/obj/libcore.a

$(BUILD)/obj/%.o: %.c
	@mkdir -p $(@D)
	$(CC) $(PROJECT_CPPFLAGS) $(CPPFLAGS) $(PROJECT_CFLAGS) $(CFLAGS) -MMD -MP -c $< -o $@

$(CORE_ARCHIVE): $(CORE_OBJECTS)
	@rm -f $@
	$(AR) qcs $@ $^

all: $(CORE_ARCHIVE)

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
