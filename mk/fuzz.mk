# `make fuzz` runs libFuzzer with ASan and UBSan on each of tests/fuzz/fuzz_*.c. `make fuzz-NAME` runs one, once built.
# The corpus grows from run to run, and an input that fails is left in $(BUILD)/fuzz/findings.
#   FUZZ_FLAGS=...    libFuzzer's flags; `-seed=1 -runs=N` repeats exactly from an empty corpus

FUZZ_FLAGS ?= -max_total_time=1200
FUZZ_BUILD := $(BUILD)/fuzz
FUZZERS := tensor fuse run
FUZZ_SEEDS := $(FUZZ_BUILD)/seeds

# A model may ask for any amount of memory. Here a large request fails, and so takes no time to fill.
FUZZ_ENVIRONMENT := ASAN_OPTIONS=allocator_may_return_null=1:max_allocation_size_mb=32 UBSAN_OPTIONS=print_stacktrace=1 \
                    OPENBLAS_NUM_THREADS=1
FUZZ_LIMITS := -timeout=60 -malloc_limit_mb=2147483647 -rss_limit_mb=4096 -max_len=200000
# Splicing two files, or piling changes up, seldom leaves a model that loads.
FUZZ_STRATEGY := -cross_over=0 -mutate_depth=2

.PHONY: fuzzers $(FUZZERS:%=fuzz-%)

fuzz:
	@$(INSTALL_PACKAGES) build fuzz
	@$(INSTALL_REQUIREMENTS) test
	@$(MAKE) $(SUBMAKE_FLAGS) --silent fuzzers $(FUZZ_SEEDS)
	@$(MAKE) $(SUBMAKE_FLAGS) --silent --output-sync $(FUZZERS:%=fuzz-%)

fuzzers:
	@$(MAKE) BUILD=$(FUZZ_BUILD) CC=clang CUDA=0 SANITIZE=address,undefined,fuzzer-no-link \
	    CFLAGS='-O1 -g -fno-sanitize-coverage=trace-cmp' $(FUZZERS:%=$(FUZZ_BUILD)/bin/fuzz_%)

$(BUILD)/bin/fuzz_%: $(addprefix $(BUILD)/obj/tests/fuzz/,fuzz_%.o harness.o mutator.o) $(CORE_ARCHIVE)
	@mkdir -p $(@D)
	$(CC) $(SANITIZER_FLAGS) -fsanitize=fuzzer $(LDFLAGS) $^ $(PROJECT_LIBS) -o $@

$(patsubst %.c,$(BUILD)/obj/%.o,$(wildcard tests/fuzz/*.c)): | $(BUILD)/generated/proto/onnx.pb-c.h

$(FUZZ_SEEDS): tests/fuzz/seeds.py $(wildcard models/demo/*.onnx) | $(BUILD)/bin/onnx-fuse
	@rm -rf $@
	$(VENV_PYTHON) $< $@ $(BUILD)/bin/onnx-fuse || { rm -rf $@; exit 1; }

$(FUZZERS:%=fuzz-%): fuzz-%:
	@mkdir -p $(FUZZ_BUILD)/corpus/$* $(FUZZ_BUILD)/findings
	@$(FUZZ_ENVIRONMENT) $(FUZZ_BUILD)/bin/fuzz_$* $(FUZZ_LIMITS) $(FUZZ_STRATEGY) -artifact_prefix=$(FUZZ_BUILD)/findings/$*- \
	    $(FUZZ_FLAGS) $(FUZZ_BUILD)/corpus/$* $(FUZZ_SEEDS)/$(if $(filter tensor,$*),tensors,models) \
	    > $(FUZZ_BUILD)/$*.log 2>&1 || { tail -n 80 $(FUZZ_BUILD)/$*.log; exit 1; }
	@echo "fuzz-$*: $$(tail -n 1 $(FUZZ_BUILD)/$*.log)"
