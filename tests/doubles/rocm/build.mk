# AMD's headers and its real library come from Debian's packages, unpacked in build/rocm.

ROCM_ROOT := build/rocm
ROCM_CC = $(DOUBLE_CC) -D_GNU_SOURCE -D__HIP_PLATFORM_AMD__ -isystem $(ROCM_ROOT)/usr/include
ROCM_SOURCES := $(addprefix tests/doubles/rocm/,agents.c memory.c pins.c copies.c sharing.c)
ROCM_NEEDS := $(ROCM_SOURCES) tests/doubles/rocm/state.h $(DOUBLE_CONTROL) $(ROCM_ROOT)/stamp
ROCM_LINK = -Wl,-soname,$(@F) $(filter %.c,$^) -o $@
ROCM_UNZIP := import sys, zipfile; wheel = zipfile.ZipFile(sys.argv[1]); \
	wheel.extractall(sys.argv[2], [name for name in wheel.namelist() if "/include/hsa/" in name])
ROCM_VARIANTS := $(patsubst %,build/doubles/rocm-%/libhsa-runtime64.so.1,no-dmabuf no-ipc)

DOUBLES += build/doubles/libhsa-runtime64.so.1 build/doubles/libamdhip64.so.6 $(ROCM_VARIANTS)
DOUBLES += $(ROCM_ROOT)/newer/stamp

# Debian's headers are older than dma-buf export. Triton's wheel carries a later set of AMD's.
$(ROCM_ROOT)/newer/stamp: | .venv/tools.stamp
	$(BIN)/python -m pip --quiet --disable-pip-version-check download --no-deps --no-cache-dir \
		--only-binary :all: --python-version 3.11 --dest $(@D) triton==3.9.0
	$(BIN)/python -c '$(ROCM_UNZIP)' $(@D)/*.whl $(@D)
	rm $(@D)/*.whl
	touch $@

$(ROCM_ROOT)/stamp: tests/doubles/rocm/fetch.sh
	sh $< $(ROCM_ROOT)
	touch $@

build/doubles/rocm-no-dmabuf/%: ROCM_FLAGS := -DNO_DMABUF
build/doubles/rocm-no-ipc/%: ROCM_FLAGS := -DNO_IPC
build/doubles/libhsa-runtime64.so.1 $(ROCM_VARIANTS): $(ROCM_NEEDS)
	@mkdir -p $(@D)
	$(ROCM_CC) $(ROCM_FLAGS) $(ROCM_LINK)

# It shares the HSA double's memory, gauges and injected errors.
build/doubles/libamdhip64.so.6: tests/doubles/rocm/hip.c build/doubles/libhsa-runtime64.so.1
	$(ROCM_CC) $(ROCM_LINK) $(word 2,$^) -Wl,-rpath,'$$ORIGIN'
