# The operators' inner loops have lengths that are known only at run time, which -O2 alone does not vectorise.
$(BUILD)/obj/ops/%.o: PROJECT_CFLAGS += -ftree-vectorize -fno-math-errno
