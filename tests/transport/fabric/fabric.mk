# make test runs on Debian's libfabric, unpacked in build/libfabric.
# make test-fabric runs the slower variants too, and then all of it again on conda-forge's 2.x.
# make test-verbs runs both versions on Soft-RoCE, in a guest. ARGS replaces the choice of tests.

FABRIC_ROOT := $(CURDIR)/build/libfabric
FABRIC_STAMP := $(FABRIC_ROOT)/debian/stamp
WITH_FABRIC = PATH="$$PATH:$(FABRIC_ROOT)/debian/programs" \
	LD_LIBRARY_PATH="$(1)$(FABRIC_ROOT)/debian/libraries$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}"
FABRIC_TESTS := --all-fabrics -k fabric tests/transport tests/conformance tests/wireup

# The build finds the headers only if they are there first.
ifneq ($(filter test test-fabric test-verbs% check bench bench-release stress stress-%,$(MAKECMDGOALS)),)
$(TEST_ENV)/build.stamp: $(FABRIC_STAMP)
endif
$(TEST_ENV)/build.stamp $(STRESS_RUNS): export CMAKE_INCLUDE_PATH := $(FABRIC_ROOT)/debian/usr/include:$(CMAKE_INCLUDE_PATH)

.PHONY: test-fabric
test-fabric: build .venv/test.stamp doubles support $(FABRIC_STAMP) $(FABRIC_ROOT)/conda/stamp $(FABRIC_ROOT)/headers/stamp
	$(call WITH_FABRIC) $(BIN)/pytest $(FABRIC_TESTS)
	$(call WITH_FABRIC,$(FABRIC_ROOT)/conda/lib:) $(BIN)/pytest $(FABRIC_TESTS)

VERBS := tests/transport/fabric/verbs
VERBS_HEAVY = $(filter tests/conformance/%,$(HEAVY))
VERBS_TESTS = $(VERBS) $(addprefix tests/transport/fabric/test_fabric_,reads.py neighbours.py descriptors.py) \
	tests/conformance tests/api/group tests/coll/test_against_numpy.py \
	$(addprefix --ignore ,$(VERBS_HEAVY))
VERBS_PYTEST := $(BIN)/pytest --disable-plugin-autoload -p timeout --verbs --timeout 600

# $(1) goes before Debian's libraries, and $(2) chooses the tests. Collecting those on the host first
# leaves their bytecode for the guest, which compiles slowly.
define ON_VERBS
	$(BIN)/python -m compileall -q src
	PYTHONDONTWRITEBYTECODE= $(call WITH_FABRIC,$(1)) $(VERBS_PYTEST) $(2) --collect-only >/dev/null
	$(BIN)/python tests/guest/run.py --cores 1 --env TEST_SLOWDOWN=4 \
		--env LD_LIBRARY_PATH=$(1)$(FABRIC_ROOT)/debian/libraries -- \
		sh $(VERBS)/soft_roce.sh $(FABRIC_ROOT)/debian $(VERBS_PYTEST) $(2)
endef

.PHONY: test-verbs test-verbs-quick test-verbs-1 test-verbs-2
test-verbs: test-verbs-1 test-verbs-2
test-verbs-quick: ARGS = $(VERBS) -m quick
test-verbs-2: NEWER = $(FABRIC_ROOT)/conda/lib:
test-verbs-2: $(FABRIC_ROOT)/conda/stamp
test-verbs-1 test-verbs-2 test-verbs-quick: build .venv/test.stamp doubles support $(FABRIC_STAMP)
	$(call ON_VERBS,$(NEWER),$(or $(ARGS),$(VERBS_TESTS)))
	$(if $(ARGS),,$(call ON_VERBS,$(NEWER),$(VERBS_HEAVY)))

FABRIC_HELPERS := $(addprefix $(FABRIC_ROOT)/helpers/,neighbour.so verbs/break_qp.so)
support: $(FABRIC_HELPERS)
$(FABRIC_ROOT)/helpers/%.so: tests/transport/fabric/%.c $(FABRIC_STAMP)
	mkdir -p $(@D)
	$(CC) -shared -fPIC -Wall -isystem $(FABRIC_ROOT)/debian/usr/include $< -o $@ \
		-Wl,--as-needed $(FABRIC_ROOT)/debian/libraries/libfabric.so.1

$(FABRIC_STAMP): tests/transport/fabric/fetch.sh
	sh $< $(@D)
	touch $@

# conda-forge's package has no headers, so those of 2.x come from Debian 13.
$(FABRIC_ROOT)/headers/stamp: tests/transport/fabric/fetch.sh
	sh $< $(@D) trixie
	touch $@

$(FABRIC_ROOT)/conda/stamp:
	micromamba create --yes --quiet --prefix $(@D) --override-channels -c conda-forge 'libfabric>=2,<3'
	touch $@
