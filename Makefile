# Every target makes the environment that it needs, in .venv.

# Without its bytecode cached, each interpreter that a test starts would compile pinwire again.
unexport PYTHONDONTWRITEBYTECODE

PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip --quiet --disable-pip-version-check
# WITH names another interpreter for the tests, which gets an environment of its own.
TEST_ENV := $(if $(WITH),.venv-$(notdir $(WITH)),.venv)
NO_TORCH := $(filter no,$(TORCH))
TEST_GROUP := $(if $(NO_TORCH),test-without-torch,test)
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
WORKERS ?= 4
PYTEST = $(call WITH_FABRIC) $(TEST_ENV)/bin/pytest --numprocesses $(WORKERS) --dist worksteal \
	$(if $(NO_TORCH),--without-torch)

# make test [WITH=python3.14] [TORCH=no] [ARGS=PATH]
test: $(TEST_ENV)/build.stamp $(TEST_ENV)/$(TEST_GROUP).stamp doubles support
ifdef ARGS
	$(PYTEST) $(ARGS)
else
	$(PYTEST) $(addprefix --ignore ,$(HEAVY) $(DASK))
	$(PYTEST) $(HEAVY)
	$(PYTEST) $(DASK)
endif

# CPython's own tests, from its installed `test` package, on pinwire.multiprocessing.
# make test-cpython [WITH=python3.13] [ARGS="--method fork -k Pool"]
test-cpython: $(TEST_ENV)/build.stamp
	PYTHONPATH=tests $(TEST_ENV)/bin/python -m support.cpython $(ARGS)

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

.venv/test.stamp .venv/test-without-torch.stamp: .venv/%.stamp: .venv/tools.stamp
	$(PIP) install --group $*
	touch $@

.venv-%/$(TEST_GROUP).stamp: pyproject.toml | .venv-%/build.stamp
	$(@D)/bin/pip --quiet install --group $(TEST_GROUP)
	touch $@

include benchmarks/bench.mk stress/stress.mk tests/doubles/doubles.mk tests/transport/fabric/fabric.mk \
	tests/devices/gpu.mk tests/support/compiled/compiled.mk tests/api/group/launchers.mk \
	tests/guest/arm.mk tests/pytorch/torch.mk

clean:
	rm -rf .venv .venv-* build
