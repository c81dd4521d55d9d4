# Builds the emulator for one torch. `run` calls this, and sets PACKAGES, PROJECT and OUT.
TORCH := $(PACKAGES)/torch
# Triton, which torch installs, has the few CUDA headers that otherwise come only with nvcc.
INCLUDES := -I. -I$(PROJECT)/csrc -isystem $(TORCH)/include -isystem $(PACKAGES)/nvidia/cu13/include \
            -isystem $(PACKAGES)/nvidia/nccl/include -idirafter $(PACKAGES)/triton/backends/nvidia/include
FLAGS := -std=c++20 -fPIC -O2 -g1 -DNDEBUG -ffp-contract=off -Wall -Wextra -Werror $(INCLUDES)
objects = $(patsubst %.cpp,$(OUT)/%.o,$(wildcard $(1)))
RUNTIME := $(call objects,device/*.cpp cuda/*.cpp nccl/*.cpp)
KERNELS := $(call objects,kernels/*.cpp)

.DELETE_ON_ERROR:
all: $(OUT)/kernels.so $(OUT)/libcuda.so.1

# It is preloaded, so it also hides the real CUDA runtime and NCCL that torch links.
$(OUT)/libcuda.so.1: $(RUNTIME) $(OUT)/stubs.cpp
	g++ -shared $(FLAGS) $^ -Wl,-soname,libcuda.so.1 -o $@
	ln -sf libcuda.so.1 $(OUT)/libnvidia-ml.so.1

$(OUT)/kernels.so: $(KERNELS)
	g++ -shared $^ -L$(TORCH)/lib -lc10 -lc10_cuda -ltorch_cpu -ltorch_cuda -o $@

$(OUT)/stubs.cpp: write_stubs.sh $(RUNTIME)
	./write_stubs.sh $(TORCH) $(RUNTIME) >$@

# nccl.h includes CUDA's narrow types, which it does not use. Their headers need a toolkit.
$(RUNTIME): FLAGS += -D__CUDA_FP16_H__ -D__CUDA_BF16_H__ -D__CUDA_FP8_H__

# These two include most of ATen, and take far longer to optimise than to run.
$(OUT)/kernels/operators.o: FLAGS += -O1
$(OUT)/kernels/batch_norm.o: FLAGS += -O0

$(OUT)/%.o: %.cpp Makefile
	mkdir -p $(@D)
	g++ -c $(FLAGS) -MMD -MP $< -o $@

-include $(RUNTIME:.o=.d) $(KERNELS:.o=.d)
