from collections.abc import Callable, Iterable
from typing import Any, TypeVar, final

from pinwire._coll.collective import Collective
from pinwire._coll.communicator import Communicator
from pinwire._options import Options
from pinwire._util.deadline import Timeout

DEFAULT_TIMEOUT: Any
_Result = TypeVar("_Result")

class GroupTimeout: ...

@final
class Executor:
    def __init__(
        self,
        comm: Communicator,
        options: Options,
        name: str,
        timeout: Timeout,
        connect: Callable[[Iterable[int]], object],
        done_fd: int,
    ) -> None: ...
    @property
    def calls(self) -> int: ...
    def post(
        self,
        owner: object,
        kind: int,
        first: object,
        second: object,
        op: object,
        root: object,
        timeout: Timeout,
    ) -> Collective: ...
    def check_process(self) -> None: ...
    def check_open(self) -> None: ...
    def refuse(self) -> None: ...
    def wait(self, collective: Collective, timeout: Timeout) -> bool: ...
    def run_alone(self, function: Callable[..., _Result], *arguments: object) -> _Result: ...
    def finish_posted(self) -> None: ...
    def reap(self, may_wait: bool = True) -> None: ...
    def tick(self) -> None: ...
    def stop(self) -> bool: ...
