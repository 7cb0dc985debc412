"""The receiver copies from the sender's shared arrays, which it has mapped."""

import cython
from cython import address, cast, pointer
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._protocol import wire
from cython.cimports.pinwire._protocol.channel import Channel
from cython.cimports.pinwire._protocol.op import VIA_MAPPING
from cython.cimports.pinwire._protocol.rndv.method import (
    LIKELY_FASTEST,
    NO,
    SOURCE_SHARED,
    STEP,
    YES,
    Method,
    RndvTransfer,
    Step,
    install,
    landed,
    remaining,
)
from cython.cimports.pinwire._protocol.rndv.tuner import MIN_NONTEMPORAL


@cython.final
@cython.cclass
class MappedCopy(Method):
    def applies(self, channel: Channel, transfer: pointer[RndvTransfer]) -> cython.int:
        if transfer.source != SOURCE_SHARED:
            return NO
        return LIKELY_FASTEST if transfer.is_tuned else YES

    def step(self, channel: Channel, transfer: pointer[RndvTransfer]) -> Step:
        op, source = transfer.op, address(transfer.remote)
        size: uint64_t = min(remaining(transfer), cast(uint64_t, STEP))
        if op.on_device:
            channel.inbound.copy(address(op.cursor), source, size)
        else:
            layout.copy_between(address(op.cursor), source, size, op.nbytes >= MIN_NONTEMPORAL)
        return landed(size)


install(MappedCopy(), wire.MAPPED, VIA_MAPPING)
