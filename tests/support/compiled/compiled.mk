# Test support that has to call pinwire's C functions, built into build/support.

SUPPORT_PYTHON := $(TEST_ENV)/bin/python
# Each interpreter imports the library that has its own suffix.
SUFFIX := $(shell $(or $(WITH),$(PYTHON)) -c 'import sysconfig; print(sysconfig.get_config_var("EXT_SUFFIX"))')
SUPPORT := $(patsubst tests/support/compiled/%.py,build/support/%$(SUFFIX),$(wildcard tests/support/compiled/*.py))
PYTHON_HEADERS = $(shell $(SUPPORT_PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')
NUMPY_HEADERS = $(shell $(SUPPORT_PYTHON) -c 'import numpy; print(numpy.get_include())')

.PHONY: support
support: $(SUPPORT)

build/support/%$(SUFFIX): tests/support/compiled/%.py tests/support/compiled/%.pxd \
		$(filter-out %.py,$(SOURCES)) | $(TEST_ENV)/build.stamp
	mkdir -p $(@D)
	$(SUPPORT_PYTHON) -m cython -3 -X infer_types=True,cdivision=True -I src $< -o $(@:.so=.c)
	$(CC) -shared -fPIC -O0 -DPINWIRE_DEBUG -Isrc -I$(PYTHON_HEADERS) -I$(NUMPY_HEADERS) \
		$(@:.so=.c) -o $@
