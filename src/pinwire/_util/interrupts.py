"""Distinguishes an exception raised by a signal handler from a failure of the interrupted code.

A handler can run between any two bytecodes and may raise anything, such as an alarm's TimeoutError.
So every `except` clause that would blame a peer or a value checks here first.
"""

import contextlib
import inspect
import traceback
from types import FrameType, TracebackType


def is_interrupt(error: BaseException) -> bool:
    if not isinstance(error, Exception):
        return True
    return any(_is_handler(frame) for frame, _ in traceback.walk_tb(error.__traceback__))


def reraise_interrupt(error: BaseException) -> None:
    if is_interrupt(error):
        raise error


class suppress(contextlib.suppress):
    """Like `contextlib.suppress`, but never suppresses an exception from a signal handler."""

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> bool:
        if error is None or is_interrupt(error):
            return False
        return super().__exit__(kind, error, trace)


def _is_handler(frame: FrameType) -> bool:
    """Recognises a signal handler: it is passed the interrupted frame, which is also its caller."""
    # Reading the locals of a frame that is handling the error would tie the two in a cycle, which
    # keeps all its callers' variables alive. pinwire's own frames are no handlers in any case.
    if frame.f_back is None or str(frame.f_globals.get("__name__")).startswith("pinwire."):
        return False
    names, rest, _, values = inspect.getargvalues(frame)
    given = [values.get(name) for name in names]
    if rest and type(more := values.get(rest)) is tuple:
        given += more
    return any(value is frame.f_back for value in given)
