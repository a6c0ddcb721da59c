# The CPU back end's inner loops are compiled once for each instruction set, and chosen at run time.

CPU_LOOPS := $(BUILD)/obj/runtime/cpu/simd_
$(CPU_LOOPS)%.o: PROJECT_CFLAGS += -ffp-contract=fast

ifneq ($(filter x86_64-%,$(shell $(CC) -dumpmachine 2>/dev/null)),)
$(CPU_LOOPS)avx2.o $(CPU_LOOPS)avx2_vnni.o: PROJECT_CFLAGS += -mavx2 -mfma -mf16c
$(CPU_LOOPS)avx512.o $(CPU_LOOPS)avx512_vnni.o: PROJECT_CFLAGS += -mavx512f -mavx512bw -mfma -mf16c
$(CPU_LOOPS)avx2_vnni.o: PROJECT_CFLAGS += -mavxvnni
$(CPU_LOOPS)avx512_vnni.o: PROJECT_CFLAGS += -mavx512vnni
endif
