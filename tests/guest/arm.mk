# make test-arm [ARM_KERNEL=linux-image-6.12-arm64-16k] [ARGS="tests/conformance -k shm"]
# Cross-builds the wheel, and runs the conformance suite on an emulated Arm machine.

.PHONY: test-arm

ARM := $(CURDIR)/build/arm
ARM_KERNEL ?= linux-image-arm64
# The guest runs Debian's Python, which must be of the same version as the one in .venv.
ARM_PYTHON = $(shell $(BIN)/python -c 'import sys; print("%d.%d" % sys.version_info[:2])')
ARM_TAG = $(subst .,,$(ARM_PYTHON))
ARM_BUILD = build/cp$(ARM_TAG)-cp$(ARM_TAG)-linux_aarch64

test-arm: build/arm/site.stamp
	$(BIN)/python tests/guest/run.py --arch arm64 --kernel $(ARM_KERNEL) --timeout 36000 \
		--root $(ARM)/root --share $(CURDIR) --env PYTHONPATH=$(ARM)/site --env TEST_SLOWDOWN=4 \
		-- python$(ARM_PYTHON) -m pytest -p no:cacheprovider --timeout 900 \
		$(addprefix --ignore ,$(HEAVY)) $(or $(ARGS),tests/conformance)

build/arm/root.stamp: | .venv/tools.stamp
	sh tests/guest/unpack.sh $(ARM)/compiler --with-dependencies gcc-aarch64-linux-gnu
	sh tests/guest/unpack.sh -a arm64 $(ARM)/root --with-dependencies base-files dash coreutils \
		python$(ARM_PYTHON) libpython$(ARM_PYTHON)-dev libc6-dev libstdc++6 libfabric-dev
	echo '127.0.0.1 localhost' >$(ARM)/root/etc/hosts
	echo 'root:x:0:0:root:/root:/bin/sh' >$(ARM)/root/etc/passwd
	$(BIN)/python -m compileall -qq $(ARM)/root/usr/lib/python$(ARM_PYTHON)
	touch $@

# Cython's output is the same for every processor, so that of the native build is reused.
build/arm/wheel.stamp: build/arm/root.stamp .venv/build.stamp
	mkdir -p $(ARM_BUILD)
	cd $(subst aarch64,$(shell uname -m),$(ARM_BUILD)) && find pinwire -name '*.c' -o -name '*.c.dep' \
		| xargs cp --parents --preserve=timestamps --target-directory $(CURDIR)/$(ARM_BUILD)
	rm -rf $(ARM)/wheel
	PATH="$(CURDIR)/$(BIN):$(ARM)/compiler/usr/bin:$$PATH" CC=aarch64-linux-gnu-gcc \
	LD_LIBRARY_PATH=$(ARM)/compiler/usr/lib/$(shell uname -m)-linux-gnu \
	CFLAGS=-I$(ARM)/root/usr/include/python$(ARM_PYTHON) CMAKE_INCLUDE_PATH= \
	_PYTHON_HOST_PLATFORM=linux-aarch64 SETUPTOOLS_EXT_SUFFIX=.cpython-$(ARM_TAG)-aarch64-linux-gnu.so \
		$(PIP) wheel --no-build-isolation --no-deps --wheel-dir $(ARM)/wheel . \
		-C build-dir=$(ARM_BUILD) -C cmake.define.CMAKE_SYSTEM_NAME=Linux \
		-C cmake.define.CMAKE_SYSTEM_PROCESSOR=aarch64 -C cmake.define.CMAKE_SYSROOT=$(ARM)/root
	touch $@

build/arm/site.stamp: build/arm/wheel.stamp
	rm -rf $(ARM)/site
	$(PIP) install --target $(ARM)/site --only-binary :all: --platform linux_aarch64 \
		--platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64 \
		$(ARM)/wheel/*.whl pytest pytest-timeout hypothesis uvloop
	touch $@
