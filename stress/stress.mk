# make stress, or one run with its arguments: make stress-kills ARGS="--events 500"

STRESS_RUNS := $(addprefix stress-,kills groups queues limits soak races fuzz sanitize)
.PHONY: stress stress-crowds $(STRESS_RUNS)

stress: stress-crowds $(STRESS_RUNS)

$(STRESS_RUNS): stress-%: build .venv/test.stamp
	$(call WITH_FABRIC) $(BIN)/python -m stress.$* $(ARGS)

stress-crowds: build
	$(BIN)/python -m benchmarks crowds $(ARGS)

stress-fuzz: .venv/stress.stamp
stress-sanitize: doubles support

# Atheris brings libFuzzer.
.venv/stress.stamp: .venv/tools.stamp
	$(PIP) install 'atheris>=3'
	touch $@
