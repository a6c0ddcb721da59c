# The operators' inner loops have lengths that are known only at run time, which -O2 alone does not vectorise.
$(BUILD)/obj/ops/%.o: PROJECT_CFLAGS += -ftree-vectorize -fno-math-errno

OPERATOR_LISTER := $(BUILD)/tests/list-operators

$(OPERATOR_LISTER): $(BUILD)/obj/tests/tools/list_operators.o $(CORE_ARCHIVE)
	@mkdir -p $(@D)
	$(CC) $(SANITIZER_FLAGS) $(LDFLAGS) $^ $(PROJECT_LIBS) -o $@

all: $(OPERATOR_LISTER)

# Runs ONNX's node tests and rewrites the page. It needs the Python environment that `make test` makes.
.PHONY: operators-page
operators-page: all
	BUILD=$(BUILD) $(VENV_PYTHON) tests/e2e/operators_page.py docs/operators.md
