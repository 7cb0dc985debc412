"""The plugin of `pytest --verbs`, which moves tests onto verbs and leaves out the others."""

from contextlib import ExitStack

import pytest

from pinwire._api.group import inquiry
from support import fabric, jobs

jobs.IN_PLACE_OF_SOCKETS = {"transport": "fabric", "provider": "verbs"}
# To ask a rank who is late can take a new connection, which is slow under emulation. The answer is
# still due within the communicator's INQUIRY_TIME.
inquiry._STEP = 1.5


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: part of the short run that CI makes on verbs")


def pytest_collection_modifyitems(items):
    def uses_verbs(item):
        given = item.callspec.params.values() if hasattr(item, "callspec") else ()
        names = [value for value in given if isinstance(value, str)]
        is_named = any(name.endswith(("fabric-verbs", " sockets")) for name in names)
        if "encrypt" in item.path.name:  # encryption rules out libfabric
            return False
        return is_named or "fabric" in item.path.parent.parts[-2:]

    items[:] = filter(uses_verbs, items)


@pytest.fixture(scope="session", autouse=True)
def card_opened():
    """A card's descriptors stay open for the life of the process, so they are no test's leak."""
    with ExitStack() as cleanup:
        for card in "rxe0", "rxe1", "rxe2":
            fabric.wire_for("fabric-verbs", cleanup).pair(provider=card)
