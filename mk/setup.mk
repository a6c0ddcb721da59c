# The targets that set a machine up for themselves, and the check that names what the others lack.
#   VENV=DIR    the Python environment to make or use
#   JOBS=N      how many compilers and tests run at once

VENV ?= $(BUILD)/venv
JOBS ?= $(shell nproc)
VENV_PYTHON := $(VENV)/bin/python
INSTALL_PACKAGES := scripts/packages.sh install
INSTALL_REQUIREMENTS := scripts/venv.sh $(VENV)

# These install first and build in a second make, which then finds the packages.
SELF_INSTALLING := demo fuzz wheel test test-unit test-sanitized test-threads test-e2e test-integration test-models models-env lint format
SUBMAKE_FLAGS = --no-print-directory $(if $(findstring jobserver,$(MAKEFLAGS)),,--jobs=$(JOBS))
.PHONY: $(SELF_INSTALLING)

GOALS := $(or $(MAKECMDGOALS),all)
ifneq ($(filter-out $(SELF_INSTALLING) clean uninstall,$(GOALS)),)
MISSING_PACKAGES := $(shell CC='$(CC)' CPPFLAGS='$(CPPFLAGS)' scripts/packages.sh missing \
                            build $(if $(filter unit%,$(GOALS)),test))
ifneq ($(MISSING_PACKAGES),)
$(error Missing packages. On Debian or Ubuntu, run `make demo` or: sudo apt-get install $(MISSING_PACKAGES))
endif
endif

demo:
	@$(INSTALL_PACKAGES) build
	@$(MAKE) $(SUBMAKE_FLAGS) --silent all
	@scripts/demo.sh $(BUILD)

models-env:
	@$(INSTALL_REQUIREMENTS) models
