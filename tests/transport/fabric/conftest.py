import pytest
from support import fabric
from support.peers import Wire


def pytest_ignore_collect(collection_path, config):
    """These need what only another make target provides, or more time than `make test` has."""
    option = {"slow": "--all-fabrics", "verbs": "--verbs"}.get(collection_path.name)
    return (option is not None and not config.getoption(option)) or None


def pytest_generate_tests(metafunc):
    if "wire" in metafunc.fixturenames:
        software = ["fabric-native", "fabric-rxm", "fabric-native-hardware"]
        settings = ["fabric-verbs"] if metafunc.config.getoption("--verbs") else software
        metafunc.parametrize("wire", settings, indirect=True)


@pytest.fixture
def wire(request, cleanup):
    return fabric.wire_for(request.param, cleanup)


@pytest.fixture
def verbs(cleanup):
    return fabric.wire_for("fabric-verbs", cleanup)


@pytest.fixture
def native(cleanup, request):
    """One provider, for a test that need not run on each."""
    provider = "verbs" if request.config.getoption("--verbs") else fabric.native()
    return Wire(cleanup, "fabric", provider=provider)
