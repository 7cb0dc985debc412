"""PyTorch's `DataLoader`, whose own iterator and workers run on pinwire's queues."""

import multiprocessing
from collections.abc import Callable
from typing import Any, TypeVar

import torch.utils.data
from torch._utils import ExceptionWrapper
from torch.utils.data.dataloader import _BaseDataLoaderIter, _MultiProcessingDataLoaderIter

from pinwire.multiprocessing import get_context
from pinwire.multiprocessing.queues import Queue, SimpleQueue
from pinwire.torch import _collate

_Sample = TypeVar("_Sample", covariant=True)


class DataLoader(torch.utils.data.DataLoader[_Sample]):
    """Takes the arguments of `torch.utils.data.DataLoader`, and gives the same batches.

    Workers collate into shared memory, which they use again once a batch has been dropped.
    """

    def _get_iterator(self) -> _BaseDataLoaderIter:
        if self.num_workers == 0:
            return super()._get_iterator()
        self.check_worker_number_rationality()
        return _MultiProcessingDataLoaderIter(_WithContext(self))


class _WithContext:
    """The loader as its iterator sees it. Libraries that rebuild a loader read the real one."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self.multiprocessing_context = _Context(loader.multiprocessing_context)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class _Context:
    """The three things that the iterator asks of a context."""

    def __init__(self, given: Any) -> None:
        is_standard = given is None or type(given).__module__ == multiprocessing.context.__name__
        self._starter: Any = given
        if is_standard:  # pinwire's processes keep a dataset of `pinwire.empty` shared under spawn
            self._starter = get_context(given and given.get_start_method())

    def Process(self, target: Callable[..., None], args: tuple[Any, ...]) -> Any:
        return self._starter.Process(target=_work, args=(target, *args))

    def Queue(self) -> Queue:
        return _BatchQueue()

    def Event(self) -> "_Event":
        return _Event()


def _work(loop: Callable[..., None], *args: Any) -> None:
    _collate.install()
    loop(*args)


class _BatchQueue(Queue):
    def put(self, obj: Any, *args: Any, **keywords: Any) -> None:
        """Hands over views. A batch that cannot be sent raises in the trainer, in its turn."""
        try:
            super().put(obj, copy=False)
        except Exception:
            worker = torch.utils.data.get_worker_info()
            if worker is None:
                raise
            where = f"in DataLoader worker process {worker.id}, while sending a batch"
            error = ExceptionWrapper(where=where)  # type: ignore[no-untyped-call]
            super().put((obj[0], error))


class _Event:
    """The standard event needs /dev/shm, and a worker that is killed can leave it locked."""

    def __init__(self) -> None:
        self._queue = SimpleQueue()

    def set(self) -> None:
        self._queue.put(None)

    def is_set(self) -> bool:
        return not self._queue.empty()
