"""pinwire's errors as `torch.distributed` raises them.

Programs that were written for gloo catch `RuntimeError`, so each of these is one too.
"""

from torch.distributed import DistBackendError

import pinwire


class PinwireError(pinwire.PinwireError, DistBackendError):
    pass


class ClosedError(pinwire.ClosedError, DistBackendError):
    pass


class MismatchError(pinwire.MismatchError, DistBackendError):
    pass


class PeerClosedError(pinwire.PeerClosedError, DistBackendError):
    pass


class PeerLostError(pinwire.PeerLostError, DistBackendError):
    pass


class GroupTimeoutError(pinwire.GroupTimeoutError, DistBackendError):
    pass


class AuthError(pinwire.AuthError, DistBackendError):
    pass


_COUNTERPARTS: dict[type, type[Exception]] = {
    pinwire.ClosedError: ClosedError,
    pinwire.MismatchError: MismatchError,
    pinwire.PeerClosedError: PeerClosedError,
    pinwire.PeerLostError: PeerLostError,
    pinwire.GroupTimeoutError: GroupTimeoutError,
    pinwire.AuthError: AuthError,
}


def translate(error: Exception, peer: int | None = None) -> Exception:
    """Returns the counterpart of an error of pinwire's, or any other error as it is.

    `peer` is the rank at the far end, if the error comes from a connection.
    """
    if not isinstance(error, pinwire.PinwireError) or isinstance(error, DistBackendError):
        return error
    made = _COUNTERPARTS.get(type(error), PinwireError)(str(error))
    vars(made).update(vars(error))
    if peer is not None and not getattr(error, "ranks", ()):
        made.args, vars(made)["ranks"] = (f"with rank {peer}: {error}",), (peer,)
    return made.with_traceback(error.__traceback__)


def timed_out(text: str, ranks: list[int]) -> GroupTimeoutError:
    error = GroupTimeoutError(text)
    error.ranks = tuple(ranks)
    return error
