# `make test` runs the Check suites, plain and under the sanitizers, and the end-to-end tests.
# `make test-integration` tries the installation, the Python packages, the examples and the HTML report in Chromium.
# `make test-models` also downloads, exports and checks the pretrained models of docs/models.md.
#   PYTEST_FLAGS=...    more flags for pytest, such as -k NAME

PYTEST = BUILD=$(BUILD) $(VENV_PYTHON) -m pytest --quiet $(PYTEST_FLAGS)

test:
	@$(MAKE) --no-print-directory test-unit
	@$(MAKE) --no-print-directory test-sanitized
	@$(MAKE) --no-print-directory test-threads
	@$(MAKE) --no-print-directory test-e2e

test-unit:
	@$(INSTALL_PACKAGES) build test
	@$(MAKE) $(SUBMAKE_FLAGS) --silent --output-sync unit

test-sanitized:
	@$(MAKE) --no-print-directory test-unit BUILD=$(BUILD)/asan SANITIZE=address,undefined CUDA=0 CFLAGS='-O1 -g'

test-threads:
	@$(INSTALL_PACKAGES) build test
	@$(MAKE) $(SUBMAKE_FLAGS) --silent unit-api BUILD=$(BUILD)/tsan SANITIZE=thread CUDA=0 CFLAGS='-O0 -g'

test-e2e:
	@$(INSTALL_PACKAGES) build test
	@$(INSTALL_REQUIREMENTS) test
	@$(MAKE) $(SUBMAKE_FLAGS) --silent all
	$(PYTEST) --numprocesses=$(JOBS) --dist=loadfile tests/e2e

test-integration:
	@$(INSTALL_PACKAGES) build test integration
	@$(INSTALL_REQUIREMENTS) test integration
	@$(MAKE) $(SUBMAKE_FLAGS) --silent all plugin
	$(PYTEST) tests/integration

test-models:
	@$(INSTALL_PACKAGES) build models
	@$(INSTALL_REQUIREMENTS) test models
	@$(MAKE) $(SUBMAKE_FLAGS) --silent all
	$(PYTEST) tests/pretrained

# It needs PyTorch with CUDA, pytest, onnx and onnxruntime in python3.
.PHONY: test-gpu test-gpu-python
# These measure the GPU's free memory, so they come after the other tests.
test-gpu test-gpu-python: all plugin
	LD_LIBRARY_PATH=$(BUILD)/lib:$$LD_LIBRARY_PATH python3 -m pytest --quiet tests/gpu/python
