import pytest


@pytest.fixture
def ends(wire):
    return wire.pair()
