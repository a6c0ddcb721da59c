# The attention kernels' architectures, their tests and their benchmark. Both of the last need a GPU to run.

COMPUTE_SANITIZER ?= compute-sanitizer
# Only our own kernels are checked, not cuDNN's.
SANITIZE_ATTENTION = $(COMPUTE_SANITIZER) --error-exitcode 1 --kernel-name kns=attention

ATTENTION_OBJECTS := $(patsubst %.cu,$(BUILD)/obj/%.o,$(sort $(wildcard kernels/attention/*.cu)))
ATTENTION_TEST_OBJECTS := $(patsubst %.c,$(BUILD)/obj/%.o,$(sort $(wildcard tests/gpu/attention/*.c)))
WAITING_KERNELS := flash_sm90 flash_decode
ATTENTION_TEST := $(BUILD)/tests/gpu/test_attention
ATTENTION_BENCH := $(BUILD)/bench/attention

attention_objects = $(1:%=$(BUILD)/obj/kernels/attention/%.o)
$(call attention_objects,dispatch): CUDA_ARCHITECTURES = $(PTX_80)
$(call attention_objects,flash_sm80 flash_decode flash_decode-bounded cudnn): CUDA_ARCHITECTURES = $(SM_80) $(SM_90A) $(PTX_80)
$(call attention_objects,flash_sm90 flash_sm90-bounded): CUDA_ARCHITECTURES = $(SM_90A)
$(ATTENTION_TEST_OBJECTS) $(BUILD)/obj/bench/attention.o: PROJECT_CPPFLAGS += $(CUDA_CPPFLAGS)

# The tests link these builds, in which no wait on a barrier lasts for ever.
$(call attention_objects,%-bounded): kernels/attention/%.cu
	@mkdir -p $(@D)
	$(NVCC) $(PROJECT_NVCCFLAGS) $(NVCCFLAGS) $(CUDA_ARCHITECTURES) -DATTENTION_MAX_WAITS=10000000 -MMD -MP -c $< -o $@

$(ATTENTION_TEST): $(ATTENTION_TEST_OBJECTS) $(call attention_objects,$(WAITING_KERNELS:=-bounded)) \
                   $(filter-out $(call attention_objects,$(WAITING_KERNELS)),$(ATTENTION_OBJECTS))
	@mkdir -p $(@D)
	$(CC) $(SANITIZER_FLAGS) $(LDFLAGS) $^ $(CHECK_LIBS) $(CUDA_LIBS) -o $@

$(ATTENTION_BENCH): $(BUILD)/obj/bench/attention.o $(ATTENTION_OBJECTS)
	@mkdir -p $(@D)
	$(CC) $(SANITIZER_FLAGS) $(LDFLAGS) $^ $(CUDA_LIBS) -o $@

# The test's groups are targets of their own, so that `make -j` computes their references side by side.
ATTENTION_GROUPS := $(addprefix test-gpu-attention-,math efficient flash flash-crowded flash-decode flash-sm80 \
                                flash-sm80-crowded flash-sm80-decode blocks cudnn rotary choice)

.PHONY: test-gpu test-gpu-attention $(ATTENTION_GROUPS) bench-gpu bench-gpu-attention
test-gpu: test-gpu-attention
test-gpu-attention: $(ATTENTION_GROUPS)
$(ATTENTION_GROUPS): test-gpu-attention-%: $(ATTENTION_TEST)
	CK_RUN_CASE=$* $<
	CK_RUN_CASE=$* CK_FORK=no ATTENTION_CASES=30 $(SANITIZE_ATTENTION) --tool memcheck $<
	CK_RUN_CASE=$* CK_FORK=no ATTENTION_CASES=7 $(SANITIZE_ATTENTION) --tool racecheck $<

bench-gpu: bench-gpu-attention
bench-gpu-attention: $(ATTENTION_BENCH)
	python3 -m bench.attention --program $<
