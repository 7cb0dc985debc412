"""Holds a lock in compiled code, where no signal handler can come between the steps of `with`."""


def call_locked(lock: object, function: object, *arguments: object) -> object:
    """Calls `function` under `lock`. In uncompiled Python, an interrupt could skip the release."""
    with lock:
        return function(*arguments)
