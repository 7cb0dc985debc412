"""What the process group's calls return."""

import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import pinwire
from pinwire.torch._errors import timed_out, translate
from pinwire.torch._futures import Completer


class Work(dist.Work):
    """A call that has finished, and the base of those that may not have."""

    def __init__(self, outputs: list[torch.Tensor], completer: Completer) -> None:
        super().__init__()
        self._outputs, self._completer = outputs, completer

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except Exception as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> "torch.futures.Future[Any]":
        if "_future" not in vars(self):
            self._future = self._completer.future_of(
                self.result, self.is_completed(), isinstance(self, CollectiveWork)
            )
        return self._future


class CollectiveWork(Work):
    """Posted collectives. `finish` puts the last one's result into the outputs."""

    def __init__(
        self,
        outputs: list[torch.Tensor],
        completer: Completer,
        requests: list[pinwire.Request],
        finish: Callable[[Any], None] | None,
    ) -> None:
        super().__init__(outputs, completer)
        self._requests, self._finish, self._lock = requests, finish, threading.RLock()
        if finish is not None:
            self.get_future()  # the outputs must be filled even if nobody waits

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            results = pinwire.wait_all(self._requests, timeout or None)  # PyTorch's 0 is no limit
        except pinwire.PinwireError as error:
            raise translate(error) from None
        except TimeoutError:
            text = f"a collective did not end within the {timeout} that wait was given"
            raise timed_out(text, []) from None
        with self._lock:
            if self._finish is not None:
                self._finish(results[-1])
                self._finish = None
            self._requests.clear()  # they hold the tensors, and the process group holds this list
        return True

    def is_completed(self) -> bool:
        if not all(request.done() for request in self._requests.copy()):
            return False
        if self._finish is not None:
            try:
                self.wait()
            except Exception:
                return True  # the caller's own `wait` raises it again
        return True


class CoalescedWork(Work):
    """The calls that were made under one coalescing manager."""

    def __init__(self, completer: Completer, parts: Sequence[Work]) -> None:
        super().__init__([output for part in parts for output in part._outputs], completer)
        self._parts = parts

    def wait(self, timeout: timedelta | None = None) -> bool:
        start = time.monotonic()
        for part in self._parts:
            spent = timedelta(seconds=time.monotonic() - start)
            part.wait(max(timeout - spent, timedelta.resolution) if timeout else None)
        return True

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)
