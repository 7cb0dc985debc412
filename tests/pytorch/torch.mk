# PyTorch's own distributed tests. BACKEND=gloo runs them on gloo, to compare.

.PHONY: test-torch

.venv/torch-suite.stamp: .venv/test.stamp
	$(PIP) install expecttest
	touch $@

# The suite is not written for this project's fixtures, so conftest.py is left out.
test-torch: build .venv/torch-suite.stamp
	OMP_NUM_THREADS=1 $(BIN)/pytest --noconftest tests/pytorch/suite.py $(ARGS)
