# `make install` puts the programs, the library, the manual pages and the shell completion under $(DESTDIR)$(PREFIX).
# `make wheel` builds the Python package into dist/; setup.py calls `make python-package` for its native files.

PREFIX ?= /usr/local
INSTALL ?= install
DESTINATION = $(DESTDIR)$(PREFIX)
# Under sudo, nvcc may have left the path, but the back end that it built is still wanted.
SHARED_OBJECTS = $(SHARED_LIBRARY) $(or $(CUDA_LIBRARY),$(wildcard $(BUILD)/lib/libonnxfuse_cuda.so)) \
                 $(if $(ORT_INCLUDE),$(PLUGIN))

MANUAL_PAGES := $(BUILD)/man/onnx-fuse.1 $(BUILD)/man/onnx-run.1
SUMMARY_onnx-fuse := fuse the attention of an ONNX model
SUMMARY_onnx-run := run an ONNX model on an NVIDIA GPU or the CPU
COMMANDS_onnx-fuse := inspect verify
COMMANDS_onnx-run := generate bench

# The help is the one description of the flags, and the manual pages are made from it.
$(BUILD)/man/%.1: $(BUILD)/bin/% cli/manual.awk
	@mkdir -p $(@D)
	for command in '' $(COMMANDS_$*); do $< $$command --help; done | \
	    awk -v program=$* -v version=$(VERSION) -v summary='$(SUMMARY_$*)' -f cli/manual.awk > $@

.PHONY: install uninstall python-package wheel

install: programs libraries $(MANUAL_PAGES)
	$(INSTALL) -D -m 755 -t "$(DESTINATION)/bin" $(PROGRAMS)
	$(INSTALL) -D -m 755 -t "$(DESTINATION)/lib" $(SHARED_OBJECTS)
	ln -sf $(SONAME) "$(DESTINATION)/lib/libonnxfuse.so"
	$(INSTALL) -D -m 644 -t "$(DESTINATION)/lib" $(STATIC_LIBRARY)
	$(INSTALL) -D -m 644 -t "$(DESTINATION)/include" include/onnxfuse.h
	$(INSTALL) -D -m 644 -t "$(DESTINATION)/share/man/man1" $(MANUAL_PAGES)
	$(INSTALL) -D -m 644 -t "$(DESTINATION)/share/onnx-fuse" docs/report.schema.json
	$(INSTALL) -D -m 644 cli/completion.bash "$(DESTINATION)/share/bash-completion/completions/onnx-fuse"
	ln -sf onnx-fuse "$(DESTINATION)/share/bash-completion/completions/onnx-run"
	{ printf 'prefix=%s\nversion=%s\n' "$(subst $() ,\ ,$(PREFIX))" $(VERSION); cat api/onnxfuse.pc.in; } > $(BUILD)/onnxfuse.pc
	$(INSTALL) -D -m 644 -t "$(DESTINATION)/lib/pkgconfig" $(BUILD)/onnxfuse.pc

uninstall:
	cd "$(DESTINATION)" && rm -f bin/onnx-fuse bin/onnx-run include/onnxfuse.h lib/pkgconfig/onnxfuse.pc \
	    lib/$(SONAME) lib/libonnxfuse.so lib/libonnxfuse.a lib/libonnxfuse_cuda.so lib/libonnxfuse_ep.so \
	    share/man/man1/onnx-fuse.1 share/man/man1/onnx-run.1 share/onnx-fuse/report.schema.json \
	    share/bash-completion/completions/onnx-fuse share/bash-completion/completions/onnx-run

# The shared library looks for protobuf-c and Jansson in its own folder first, so the wheel brings them along.
python-package: programs libraries
	$(INSTALL) -D -s -t "$(PACKAGE)/bin" $(PROGRAMS)
	$(INSTALL) -D -s -t "$(PACKAGE)/lib" $(SHARED_OBJECTS)
	scripts/bundle_libraries.sh $(SHARED_LIBRARY) "$(PACKAGE)/lib" libprotobuf-c libjansson

wheel:
	@$(INSTALL_PACKAGES) build
	@$(INSTALL_REQUIREMENTS)
	BUILD=$(BUILD) CUDA=$(CUDA) $(VENV_PYTHON) -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir dist .
