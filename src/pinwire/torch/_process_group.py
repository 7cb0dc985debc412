"""The back end of `torch.distributed`: a `ProcessGroup` on a pinwire group."""

import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

import pinwire
from pinwire.torch import _plans, _rendezvous
from pinwire.torch._errors import translate
from pinwire.torch._futures import Completer
from pinwire.torch._messages import Messages
from pinwire.torch._tensors import only
from pinwire.torch._work import CoalescedWork, CollectiveWork, Work

if TYPE_CHECKING:
    _Base = Any  # the stub gives each collective several overloads, which no one method matches
else:
    _Base = dist.ProcessGroup

NAME = "pinwire"
_UNSET = timedelta(0)  # options hold a negative timeout unless one was given


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])


def _create(options: Any, backend_options: object) -> "ProcessGroup":
    rank, size, timeout = options.group_rank, options.group_size, options.timeout
    name = f"process group {options.group_id}"
    try:
        group = _rendezvous.join(options.store, rank, size, timeout, name)
    except pinwire.PinwireError as error:
        raise translate(error) from None
    return ProcessGroup(group, options.store, timeout)


def _options(given: Any, op: Any = dist.ReduceOp.SUM, root: int = 0, timeout: Any = None) -> Any:
    """A `ProcessGroup`'s methods also take an operation or a root in place of their options."""
    if isinstance(given, int):
        root = given
    elif given is not None:
        op = given
    return SimpleNamespace(asyncOp=True, reduceOp=op, rootRank=root, timeout=timeout or _UNSET)


class ProcessGroup(_Base):  # type: ignore[misc]
    def __init__(self, group: pinwire.Group, store: Any, timeout: timedelta) -> None:
        super().__init__(group.rank, group.size)
        # Checkpoints, among others, ask which devices a group has back ends for.
        self._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, None)
        self._group, self._store, self._completer = group, store, Completer()
        self._messages = Messages(group, self._completer, timeout)
        self._seconds = timeout.total_seconds()
        self._name = self._description = ""
        self._lock = threading.RLock()  # callbacks and checkpoints call from threads of their own
        self._last_requests: list[pinwire.Request] = []  # their Work empties this when they end
        self._coalesced: list[Work] | None = None

    def barrier(self, opts: Any = None, **short: Any) -> Work:
        return self._run(_plans.barrier, opts, short)

    def allreduce(self, tensors: list[Tensor], opts: Any = None, **short: Any) -> Work:
        return self._run(_plans.allreduce, opts, short, tensors)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        return self._run(_plans.allreduce_coalesced, opts, {}, tensors)

    def reduce(self, tensors: list[Tensor], opts: Any = None, **short: Any) -> Work:
        return self._run(_plans.reduce, opts, short, tensors)

    def broadcast(self, tensors: list[Tensor], opts: Any = None, **short: Any) -> Work:
        return self._run(_plans.broadcast, opts, short, tensors)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None, **short: Any) -> Work:
        return self._run(_plans.allgather, opts, short, outputs, inputs)

    def allgather_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._run(_plans.allgather_coalesced, opts, {}, outputs, inputs)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._run(_plans.allgather_single, opts, {}, [output], [input])

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._run(_plans.allgather_single, opts, {}, outputs, inputs)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None, **short: Any) -> Work:
        return self._run(_plans.reduce_scatter, opts, short, outputs, inputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._run(_plans.reduce_scatter_single, opts, {}, [output], [input])

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._run(_plans.reduce_scatter_single, opts, {}, outputs, inputs)

    def gather(self, outputs: Any, inputs: Any, opts: Any = None, **short: Any) -> Work:
        return self._run(_plans.gather, opts, short, outputs, inputs)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._run(_plans.gather_single, opts, {}, output, input)

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None, **short: Any) -> Work:
        return self._run(_plans.scatter, opts, short, outputs, inputs)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        return self._run(_plans.alltoall, opts, {}, outputs, inputs)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Any = None,
        **short: Any,
    ) -> Work:
        arguments = output, input, output_split_sizes, input_split_sizes
        return self._run(_plans.alltoall_single, opts, short, *arguments)

    # PyTorch's older names.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def monitored_barrier(self, timeout: timedelta = _UNSET, wait_all_ranks: bool = False) -> None:
        """Any barrier names all the ranks that have not come."""
        self.barrier(timeout=timeout).wait()

    def send(self, tensors: list[Tensor], rank: int, tag: int) -> Work:
        return self._note(self._messages.send(only(tensors), rank, tag))

    def recv(self, tensors: list[Tensor], rank: int, tag: int) -> Work:
        return self._note(self._messages.recv(only(tensors), rank, tag))

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self._note(self._messages.recv_from_any(only(tensors), tag))

    def set_timeout(self, timeout: timedelta) -> None:
        self._seconds, self._messages.timeout = timeout.total_seconds(), timeout

    def shutdown(self) -> None:
        """Finishes the posted collectives, on which the other ranks rely, and leaves the group."""
        try:
            with suppress(pinwire.PinwireError):
                pinwire.wait_all(self._last_requests)
        finally:
            self.abort()

    def abort(self) -> None:
        self._group.close()
        self._completer.stop()
        self._last_requests = []

    # The base class would ask its back end for the rest, and has none.

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        if device.type != "cpu":
            raise RuntimeError(f"No backend type associated with device type {device.type}")
        return self

    supports_coalescing = supports_splitting = supports_shrinking = supports_time_estimate = False

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> Any:
        return self._store

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    group_name, _set_group_name = property(getGroupName), setGroupName
    group_desc, _set_group_desc = property(getGroupDesc), setGroupDesc

    def _get_sequence_number_for_group(self) -> int:
        return int(self._group.stats()["collectives"])

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        parts, self._coalesced = self._coalesced or [], None
        return CoalescedWork(self._completer, parts)

    def _note(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _run(
        self, prepare: Callable[..., _plans.Plan], opts: Any, short: dict[str, Any], *tensors: Any
    ) -> Work:
        """A blocking collective runs in the caller, which saves waking the group's thread."""
        group = self._group
        if not hasattr(opts, "asyncOp"):
            opts = _options(opts, **short)
        try:
            method, calls, outputs, root, finish = prepare(group, opts, *tensors)
        except Exception:
            self._refuse()
            raise
        timeout = opts.timeout
        keywords = {"timeout": timeout if timeout > _UNSET else self._seconds}
        if root is not None:
            keywords["root"] = root
        is_posted = opts.asyncOp
        call, results = getattr(group, "i" + method if is_posted else method), []
        try:
            with self._lock:
                for arguments in calls:
                    results.append(call(*arguments, **keywords))
                if is_posted and results:
                    self._last_requests = results
        except pinwire.PinwireError as error:
            raise translate(error) from None
        if is_posted:
            return self._note(CollectiveWork(outputs, self._completer, results, finish))
        if finish is not None:
            finish(results[-1])
        return Work(outputs, self._completer)

    def _refuse(self) -> None:
        """Makes a call that the group refuses too, so that the other ranks do not wait in vain."""
        with self._lock, suppress(TypeError, pinwire.PinwireError):
            self._group.iallreduce(None)
