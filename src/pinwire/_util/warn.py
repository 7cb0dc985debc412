"""Warnings that point at the user's own line."""

import inspect
import warnings


def warn(text: str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").split(".")[0] == "pinwire":
        frame, level = frame.f_back, level + 1
    warnings.warn(text, stacklevel=level)
