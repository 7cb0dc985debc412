# Test support that has to call pinwire's C functions, built into build/support.

SUPPORT := $(patsubst tests/support/compiled/%.py,build/support/%.so,$(wildcard tests/support/compiled/*.py))
PYTHON_HEADERS = $(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')
NUMPY_HEADERS = $(shell $(BIN)/python -c 'import numpy; print(numpy.get_include())')

.PHONY: support
support: $(SUPPORT)

build/support/%.so: tests/support/compiled/%.py tests/support/compiled/%.pxd \
		$(filter-out %.py,$(SOURCES)) | .venv/build.stamp
	mkdir -p $(@D)
	$(BIN)/cython -3 -X infer_types=True,cdivision=True -I src $< -o $(@:.so=.c)
	$(CC) -shared -fPIC -O0 -DPINWIRE_DEBUG -Isrc -I$(PYTHON_HEADERS) -I$(NUMPY_HEADERS) \
		$(@:.so=.c) -o $@
