# For a machine with an accelerator.

.PHONY: test-gpu bench-gpu test-gpu-installed bench-gpu-installed gpu-bundle

TEST_GPU = TEST_DEVICES=hardware $(1) -m pytest -rs tests/devices/transfers $(ARGS)

test-gpu: build .venv/test.stamp
	$(call TEST_GPU,$(BIN)/python)

bench-gpu: build .venv/test.stamp
	$(BIN)/python -m benchmarks --gpu $(ARGS)

# These two install nothing, and use the pinwire and the PyTorch that $(PYTHON) has.
test-gpu-installed:
	$(call TEST_GPU,$(PYTHON))

bench-gpu-installed:
	$(PYTHON) -m benchmarks --gpu $(ARGS)

# For a machine without a network: make gpu-bundle CPYTHON=python3.12, with that machine's version.
CPYTHON ?= $(PYTHON)
BUNDLE := build/gpu-bundle

gpu-bundle: doubles
	rm -rf $(BUNDLE)
	$(CPYTHON) -m pip --quiet wheel --no-deps --wheel-dir $(BUNDLE)/wheels .
	$(CPYTHON) -m pip --quiet download --only-binary :all: --no-deps --dest $(BUNDLE)/wheels \
		--requirement tests/devices/bundle/requirements.txt
	tar --create --exclude __pycache__ pyproject.toml benchmarks tests/conftest.py tests/support \
		tests/devices/transfers $(filter-out $(wildcard build/doubles/*/*),$(DOUBLES)) \
		| tar --extract --directory $(BUNDLE)
	cp tests/devices/bundle/run $(BUNDLE)
	du --summarize --human-readable $(BUNDLE)
