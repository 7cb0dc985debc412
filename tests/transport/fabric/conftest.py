import pytest
from support import fabric
from support.peers import Wire


def pytest_ignore_collect(collection_path, config):
    """These need what only `make test-fabric` fetches, or more time than `make test` has."""
    return (collection_path.name == "slow" and not config.getoption("--all-fabrics")) or None


@pytest.fixture(params=["fabric-native", "fabric-rxm", "fabric-native-hardware"])
def wire(request, cleanup):
    return fabric.wire_for(request.param, cleanup)


@pytest.fixture
def native(cleanup):
    return Wire(cleanup, "fabric", provider=fabric.native())
