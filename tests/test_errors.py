"""Which `except` clauses catch which errors."""

import pickle

import pytest

import pinwire
from pinwire import errors

LIKE_A_PIPE = {EOFError, BrokenPipeError}
BUILT_IN_BASES = {
    "AlreadyRegisteredError": set(),
    "AuthError": set(),
    "CancelledError": set(),
    "ClosedError": set(),
    "GroupTimeoutError": {TimeoutError},
    "LimitError": {ValueError},
    "MismatchError": {ValueError},
    "PeerClosedError": LIKE_A_PIPE,
    "PeerLostError": LIKE_A_PIPE,
    "ProtocolError": set(),
    "RemoteError": set(),
    "RevokedError": set(),
    "UnavailableError": set(),
}


def test_every_error_is_exported():
    exported = {name for name in pinwire.__all__ if name.endswith("Error")}
    assert exported == set(errors.__all__) == {"PinwireError", *BUILT_IN_BASES}


@pytest.mark.parametrize("name", BUILT_IN_BASES)
def test_an_error_is_caught_as_its_bases_and_as_no_other_error(name):
    kind = getattr(pinwire, name)
    others = [getattr(pinwire, other) for other in errors.__all__ if other != name]
    candidates = [*others, *LIKE_A_PIPE, ValueError, TimeoutError]
    bases = {base for base in candidates if issubclass(kind, base)}
    assert bases == {pinwire.PinwireError, *BUILT_IN_BASES[name]}


@pytest.mark.parametrize("name", BUILT_IN_BASES)
def test_an_error_keeps_its_type_and_text_on_the_way_to_another_process(name):
    copy = pickle.loads(pickle.dumps(getattr(pinwire, name)("the cause")))
    assert (type(copy), str(copy)) == (getattr(pinwire, name), "the cause")


def test_a_mismatch_keeps_its_message_on_the_way_to_another_process(wire):
    a, b = wire.pair()
    a.send(b"too long")
    with pytest.raises(pinwire.MismatchError) as caught:
        b.recv_into(bytearray(1))
    assert pickle.loads(pickle.dumps(caught.value)).value == b"too long"
