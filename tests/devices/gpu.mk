# For a machine with an accelerator. Once `make build .venv/test.stamp` has run, neither needs a network.

.PHONY: test-gpu bench-gpu

test-gpu: build .venv/test.stamp
	TEST_DEVICES=hardware $(BIN)/pytest -rs tests/devices/transfers $(ARGS)

bench-gpu: build .venv/test.stamp
	$(BIN)/python -m benchmarks --gpu $(ARGS)
