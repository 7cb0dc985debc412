"""Turns the error code of a failed operation into an exception."""

import errno

from cython import pointer
from cython.cimports.pinwire._api.endpoint import Endpoint
from cython.cimports.pinwire._memory.device import copiers
from cython.cimports.pinwire._protocol.op import (
    CANCELLED,
    DEVICE_FAILED,
    MISMATCH,
    MOVED,
    NO_FILES,
    NO_LOAN,
    NO_MAPPING,
    NO_MEMORY,
    NO_ROOM,
    PATH_REFUSED,
    PEER_FAILED,
    REVOKED,
    SENDER_WITHDREW,
    TOO_LARGE,
    Op,
)

from pinwire import errors
from pinwire._api import reports
from pinwire._util.fd_limit import too_many_files


def explain(endpoint: Endpoint, op: pointer[Op]) -> object:
    error, name, nbytes = op.error, endpoint.name, op.nbytes
    stays = "It stays queued: use recv_into, or probe(claim=True).discard()"
    if error == CANCELLED:
        return errors.CancelledError("the request was cancelled")
    if error == SENDER_WITHDREW:
        return errors.CancelledError(f"{name}: the sender withdrew the claimed message")
    if error == MISMATCH:
        return errors.MismatchError(
            f"{name}: the message ({nbytes} bytes) did not fit the receiver's target and is "
            "above its max_queued_bytes, so it was not delivered"
        )
    if error == PATH_REFUSED:
        reason = reports.FALLBACKS[op.fallback] or "CMA cannot be used"
        return errors.UnavailableError(
            f"{name}: {reason}, and strict forbids streaming; the message was not delivered"
        )
    if error == TOO_LARGE:
        limit = endpoint.max_message_bytes
        return errors.LimitError(
            f"{name}: a message of {nbytes} bytes is above max_message_bytes ({limit}). {stays}"
        )
    if error == NO_MEMORY and endpoint.pending_error != NO_MEMORY:
        return MemoryError(f"{name}: cannot allocate {nbytes} bytes for a message. {stays}")
    if error == NO_ROOM:
        size = endpoint.receiving.stalled_bytes
        return MemoryError(f"{name}: cannot allocate {size} bytes to queue the next message")
    if error == NO_MAPPING:
        return MemoryError(f"{name}: cannot map the shared memory of the next message")
    if error == NO_FILES:
        return OSError(errno.EMFILE, too_many_files(f"{name}: the next message's shared memory", 1))
    if error == DEVICE_FAILED and copiers.has_failed(op.failure):
        return copiers.error_of(op.failure)
    if error == NO_LOAN:
        return MemoryError(f"{name}: too many views are in use; send it with copy=True")
    if error == MOVED:
        return ValueError(
            f"{name}: PyTorch moved or freed a tensor's memory before the request had finished"
        )
    if error == REVOKED:
        return errors.RevokedError(
            f"{name}: the window is closed, its key is not from this peer, or PyTorch has moved "
            "its memory"
        )
    if error == PEER_FAILED:
        return errors.RemoteError(f"{name}: a device or an allocation failed in the window's owner")
    return endpoint.failure(error)
