"""The one logger of the package.

Until the program has imported `logging` it has no handler, and records would go nowhere. So pinwire
does not pay for that import itself.
"""

import sys
from functools import cache
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from logging import Logger


@cache
def _logger() -> "Logger":
    import logging

    logger = logging.getLogger("pinwire")
    logger.addHandler(logging.NullHandler())
    return logger


def _ignore(*arguments: object, **keywords: object) -> None:
    pass


class _Log:
    def __getattr__(self, method: str) -> object:
        return getattr(_logger(), method) if "logging" in sys.modules else _ignore


log = cast("Logger", _Log())
