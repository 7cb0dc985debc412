# Every target makes the environment that it needs, in .venv.

# Without its bytecode cached, each interpreter that a test starts would compile pinwire again.
unexport PYTHONDONTWRITEBYTECODE

PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip --quiet --disable-pip-version-check
SOURCES := $(shell find src -name '*.py' -o -name '*.pxd' -o -name '*.[ch]')
# A module with a .pxd is compiled: Cython checks its types, and mypy reads its stub.
COMPILED := $(patsubst %.pxd,%.py,$(filter %.pxd,$(SOURCES)))
STUBS := $(shell find src -name '*.pyi')

.PHONY: demo test test-cpython check bench build doubles clean

demo: build
	$(BIN)/pinwire bench

# Most tests fork, and a fork has more to copy once PyTorch and JAX have been imported. So the
# files that import them run afterwards, in processes of their own.
HEAVY = $(shell grep -rlE '^(import|from) (torch|jax|pandas|pyarrow)\b' --include 'test_*.py' tests)
# Importing Dask changes how every exception is pickled, so its tests run apart too.
DASK = tests/dask_comm
PYTEST = $(call WITH_FABRIC) $(BIN)/pytest --numprocesses 3 --dist worksteal

test: build .venv/test.stamp doubles support
ifdef ARGS
	$(PYTEST) $(ARGS)
else
	$(PYTEST) $(addprefix --ignore ,$(HEAVY) $(DASK))
	$(PYTEST) $(HEAVY)
	$(PYTEST) $(DASK)
endif

# CPython's own tests, from its installed `test` package, on pinwire.multiprocessing.
# make test-cpython [WITH=python3.13] [ARGS="--method fork -k Pool"]
CPYTHON_ENV = $(if $(WITH),.venv-$(notdir $(WITH)),.venv)

test-cpython: $(CPYTHON_ENV)/build.stamp
	PYTHONPATH=tests $(CPYTHON_ENV)/bin/python -m support.cpython $(ARGS)

check: build .venv/test.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	@$(BIN)/mypy $(filter-out $(COMPILED),$(filter %.py,$(SOURCES))) $(STUBS)
	$(BIN)/python -m mypy.stubtest --concise --allowlist tools/stubtest-allowlist.txt \
		$(subst /,.,$(patsubst src/%.pyi,%,$(STUBS)))
	$(BIN)/python tools/check_layers.py

build: .venv/build.stamp

.venv/tools.stamp: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) install 'pip>=25.1'
	$(PIP) install --group build
	touch $@

.venv/build.stamp: .venv/tools.stamp $(SOURCES) CMakeLists.txt tools/translate.py
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) install --no-build-isolation --editable .
	touch $@

.venv-%/build.stamp: $(SOURCES) CMakeLists.txt tools/translate.py pyproject.toml
	test -d $(@D) || $(WITH) -m venv $(@D)
	$(@D)/bin/pip --quiet install 'pip>=25.1'
	$(@D)/bin/pip --quiet install --group build
	PATH="$(CURDIR)/$(@D)/bin:$$PATH" $(@D)/bin/pip --quiet install --no-build-isolation --editable .
	touch $@

.venv/test.stamp: .venv/tools.stamp
	$(PIP) install --group test
	touch $@

include benchmarks/bench.mk stress/stress.mk tests/doubles/doubles.mk tests/transport/fabric/fabric.mk \
	tests/devices/gpu.mk tests/support/compiled/compiled.mk tests/api/group/launchers.mk \
	tests/guest/arm.mk tests/pytorch/torch.mk

clean:
	rm -rf .venv .venv-* build
