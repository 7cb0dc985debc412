"""Tells an exception that a signal handler has raised from a failure of the code that it struck.

A handler runs between any two bytecodes and may raise anything, such as the TimeoutError of an
alarm. So every `except` clause that would blame a peer or a value asks here first.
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
    """Lets an interrupt through, whatever its type."""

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
    """One of a handler's arguments is the frame that it interrupted, which is also its caller."""
    if frame.f_back is None:
        return False
    names, rest, _, values = inspect.getargvalues(frame)
    given = [values.get(name) for name in names]
    if rest and type(more := values.get(rest)) is tuple:
        given += more
    return any(value is frame.f_back for value in given)
