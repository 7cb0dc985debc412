# make test runs on Debian's libfabric, unpacked in build/libfabric.
# make test-fabric runs the slower variants too, and then all of it again on conda-forge's 2.x.

FABRIC_ROOT := $(CURDIR)/build/libfabric
FABRIC_STAMP := $(FABRIC_ROOT)/debian/stamp
WITH_FABRIC = PATH="$$PATH:$(FABRIC_ROOT)/debian/programs" \
	LD_LIBRARY_PATH="$(1)$(FABRIC_ROOT)/debian/libraries$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}"
FABRIC_TESTS := --all-fabrics -k fabric tests/transport tests/conformance tests/wireup

# The build finds the headers only if they are there first.
ifneq ($(filter test test-fabric check bench bench-release stress stress-%,$(MAKECMDGOALS)),)
.venv/build.stamp: $(FABRIC_STAMP)
endif
.venv/build.stamp $(STRESS_RUNS): export CMAKE_INCLUDE_PATH := $(FABRIC_ROOT)/debian/usr/include:$(CMAKE_INCLUDE_PATH)

.PHONY: test-fabric
test-fabric: build .venv/test.stamp doubles $(FABRIC_STAMP) $(FABRIC_ROOT)/conda/stamp $(FABRIC_ROOT)/headers/stamp
	$(call WITH_FABRIC) $(BIN)/pytest $(FABRIC_TESTS)
	$(call WITH_FABRIC,$(FABRIC_ROOT)/conda/lib:) $(BIN)/pytest $(FABRIC_TESTS)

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
