"""Says how a message differs from the target that it did not fit."""

import cython
from cython import bint, pointer
from cython.cimports.pinwire._codec.header import REQUIRED, ArrayInfo, agree, dtype_of, shape_of
from cython.cimports.pinwire._codec.pack import paths_by_hash
from cython.cimports.pinwire._codec.scatter_plan import ScatterPlan
from cython.cimports.pinwire._memory.inspection import BYTES

from pinwire._util.interrupts import reraise_interrupt
from pinwire.errors import MismatchError

MAX_SHOWN = 5


def error_for(plan: ScatterPlan, target: object, value: object, kept: bint) -> object:
    text = explain(plan, target, value)
    if kept:
        text += ". The target is untouched, and this error's value is the message"
    else:
        text += ". The message is above max_queued_bytes, so it was refused and not kept"
    error = MismatchError(f"the message does not fit the target: {text}")
    error.value = value
    return error


@cython.cfunc
def explain(plan: ScatterPlan, target: object, value: object) -> str:
    """Lists the differences between the message and the target.

    `value` is the message, if it was kept. Without it, the keys that the target lacks cannot be
    named, since a header holds only their hashes.
    """
    ours, theirs = paths_by_hash(target, "target"), paths_by_hash(value, "obj")
    differences = []
    for number in range(plan.target.count):
        wanted: pointer[ArrayInfo] = plan.target.leaves + number
        name = ours.get(wanted.entry.key_hash.low, "an array of the target")
        if wanted.partner < 0:
            differences.append(f"{name} is {describe(wanted)}, but the message has no array there")
            continue
        sent: pointer[ArrayInfo] = plan.message.leaves + wanted.partner
        shared: pointer[ArrayInfo] = plan.target.leaves + wanted.entry.source
        if not agree(sent, wanted, plan.partial):
            differences.append(f"{name} is {describe(wanted)}, but {describe(sent)} was sent")
        elif shared.filled_from != sent.entry.source:
            differences.append(
                f"{name} is the same memory as another array of the target, "
                "but the message has two different arrays for them"
            )
    for number in range(plan.message.count):
        sent = plan.message.leaves + number
        if sent.partner < 0 and sent.entry.role == REQUIRED:
            name = theirs.get(sent.entry.key_hash.low, "an array of the message")
            differences.append(f"{name} is {describe(sent)}, but the target has no array there")
    more = len(differences) - MAX_SHOWN
    return "; ".join(differences[:MAX_SHOWN]) + (f"; and {more} more" if more > 0 else "")


@cython.cfunc
def describe(leaf: pointer[ArrayInfo]) -> str:
    if leaf.array_header.kind >= BYTES:
        return f"{leaf.nbytes} plain bytes"
    try:
        dtype = dtype_of(leaf)
    except ValueError as error:
        reraise_interrupt(error)
        dtype = "an unknown dtype"
    return f"{dtype} of shape {shape_of(leaf)} ({leaf.nbytes} bytes)"
