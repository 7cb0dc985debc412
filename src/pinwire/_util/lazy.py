"""Imports the modules that many programs never use, when they are first needed."""

import importlib
import os
from types import ModuleType

from pinwire._util.locks import call_locked
from pinwire._util.unpatched import RLock

_guard = RLock()


def load(name: str) -> ModuleType:
    return call_locked(_guard, importlib.import_module, name)


def make_forks_wait() -> None:
    """A child that is forked in the middle of another thread's import would wait for it for ever.

    Call this after the other modules have registered their hooks. The last hook runs first, so a
    fork then holds none of their locks, which the import may need, while it waits.
    """
    os.register_at_fork(
        before=_guard.acquire, after_in_parent=_guard.release, after_in_child=_guard.release
    )
