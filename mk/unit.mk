# Check suites: one program for each tests/unit/FOLDER/test_NAME.c. `make unit-FOLDER` runs one folder's.
# The other C files of that folder, and those of tests/unit itself, are helpers linked into each.

UNIT_SOURCES := $(sort $(wildcard tests/unit/*/test_*.c))
UNIT_PROGRAMS := $(UNIT_SOURCES:%.c=$(BUILD)/%)
UNIT_FOLDERS := $(sort $(notdir $(patsubst %/,%,$(dir $(UNIT_SOURCES)))))
CHECK_LIBS := -l:libcheck_pic.a -l:libsubunit.a -lrt

unit_helpers = $(patsubst %.c,$(BUILD)/obj/%.o,$(filter-out $(UNIT_SOURCES),$(wildcard tests/unit/*.c tests/unit/$(1)/*.c)))

define unit_folder
$(BUILD)/tests/unit/$(1)/%: $(BUILD)/obj/tests/unit/$(1)/%.o $(call unit_helpers,$(1)) $(CORE_ARCHIVE)
	@mkdir -p $$(@D)
	$$(CC) $$(SANITIZER_FLAGS) $$(LDFLAGS) $$^ $$(CHECK_LIBS) $$(PROJECT_LIBS) -o $$@

.PHONY: unit-$(1)
unit-$(1): $(filter $(BUILD)/tests/unit/$(1)/%,$(UNIT_PROGRAMS))
	@set -e; for program in $$^; do $$$$program; done
endef
$(foreach folder,$(UNIT_FOLDERS),$(eval $(call unit_folder,$(folder))))

.PHONY: unit
unit: $(UNIT_FOLDERS:%=unit-%)
