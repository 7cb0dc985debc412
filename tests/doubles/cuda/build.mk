# The CUDA driver's double. The variants lack the optional symbols and a required one.

CUDA_HEADERS := build/headers/cuda/nvidia/cu13/include
CUDA_OBJECTS := $(patsubst tests/doubles/cuda/%.c,build/objects/cuda/%.o, \
	$(wildcard tests/doubles/cuda/*.c))
CUDA_DOUBLES := $(patsubst %,build/doubles/%libcuda.so.1,cuda-old/ cuda-no-ipc/) \
	build/doubles/libcuda.so.1
DOUBLES += $(CUDA_DOUBLES)

$(CUDA_HEADERS)/cuda.h: | .venv/tools.stamp
	$(BIN)/python -m pip --quiet --disable-pip-version-check install --no-deps --upgrade \
		--target build/headers/cuda 'nvidia-cuda-runtime>=13,<14'

build/objects/cuda/%.o: tests/doubles/cuda/%.c tests/doubles/cuda/double.h $(CUDA_HEADERS)/cuda.h
	@mkdir -p $(@D)
	$(CC) -c -fPIC -O2 -ftree-vectorize -g -Wall -Wextra -Werror -Itests/doubles \
		-isystem $(CUDA_HEADERS) $< -o $@

build/doubles/cuda-old/libcuda.so.1: HIDDEN := cuMemGetHandleForAddressRange; cuCtxRecordEvent;
build/doubles/cuda-no-ipc/libcuda.so.1: HIDDEN := cuIpcOpenMemHandle_v2;

$(CUDA_DOUBLES): $(CUDA_OBJECTS) $(DOUBLE_CONTROL)
	@mkdir -p $(@D)
	@echo '{ global: cu[A-Z]*; double_*; local: $(HIDDEN) *; };' > $@.map
	$(DOUBLE_CC) -Wl,-soname,libcuda.so.1,--version-script,$@.map $(filter-out %.h,$^) -o $@
	@rm $@.map
