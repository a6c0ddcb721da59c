# `make lint` checks the formatting, the static analysers and the order of the folders. `make format` mends the first.

SOURCE_FILES = $(sort $(shell find $(filter-out build $(BUILD) dist shared,$(wildcard *)) -type f))
C_FILES = $(filter %.c %.h %.cu %.cuh,$(SOURCE_FILES))
PYTHON_SOURCES = $(filter-out tests/%,$(filter %.py,$(SOURCE_FILES)))
SHELL_SCRIPTS = .ci/run $(filter %.sh,$(SOURCE_FILES))

# Without the toolkit there are no headers to analyse its users with.
NEEDS_TOOLKIT = runtime/cuda_device/% tests/gpu/% bench/%
TIDY_SOURCES = $(filter-out $(if $(filter 0,$(CUDA)),$(NEEDS_TOOLKIT)),$(filter %.c,$(C_FILES)))
TIDY_FLAGS = -std=c11 $(PROJECT_CPPFLAGS) $(CPPFLAGS) $(ORT_CPPFLAGS) $(if $(filter 1,$(CUDA)),$(CUDA_CPPFLAGS))

lint:
	@$(INSTALL_PACKAGES) build test lint
	@$(INSTALL_REQUIREMENTS) test lint
	$(VENV_PYTHON) scripts/check_layers.py
	$(VENV_PYTHON) -m ruff check --quiet
	$(VENV_PYTHON) -m ruff format --quiet --diff
	@$(VENV_PYTHON) -m mypy $(PYTHON_SOURCES)
	@shellcheck $(SHELL_SCRIPTS)
	@clang-format --dry-run --Werror $(C_FILES)
	@$(MAKE) $(SUBMAKE_FLAGS) --silent --output-sync --keep-going tidy

format:
	@$(INSTALL_PACKAGES) lint
	@$(INSTALL_REQUIREMENTS) lint
	$(VENV_PYTHON) -m ruff format --quiet
	@clang-format -i $(C_FILES)

.PHONY: tidy
tidy: $(CORE_ARCHIVE)
	@$(MAKE) $(TIDY_SOURCES:%=tidy/%)

# Even when quiet it counts the warnings that it hid, so its output shows only on a failure.
tidy/%: %
	@findings=$$(clang-tidy --quiet $< -- $(TIDY_FLAGS) 2>&1) || { echo "$$findings"; exit 1; }
