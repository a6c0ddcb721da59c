# `make` builds both programs into build/bin. Each part of the build has its file under mk/.
#   BUILD=DIR        where the results go
#   CUDA=0           leave the CUDA back end out even though nvcc is there
#   SANITIZE=LIST    build with -fsanitize=LIST
#   WERROR=1         make warnings errors

BUILD ?= build
CUDA ?= $(if $(shell command -v nvcc),1,0)
CFLAGS ?= -O2 -g

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SECONDARY:
.PHONY: all clean

include mk/library.mk
include $(filter-out mk/library.mk,$(sort $(wildcard mk/*.mk)))

clean:
	rm -rf $(BUILD)
