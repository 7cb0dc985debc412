"""Copies a payload that has already arrived, but is too large to copy while the GIL is held."""

import cython
from cython import address, cast, p_const_char, pointer
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.pinwire._memory.array import layout
from cython.cimports.pinwire._protocol import wire
from cython.cimports.pinwire._protocol.channel import Channel
from cython.cimports.pinwire._protocol.op import VIA_EAGER, Op
from cython.cimports.pinwire._protocol.rndv.method import (
    NO,
    SOURCE_HERE,
    STEP,
    YES,
    Method,
    RndvTransfer,
    Step,
    install,
    landed,
    remaining,
)
from cython.cimports.pinwire._protocol.wire import ControlFrame


@cython.final
@cython.cclass
class LocalCopy(Method):
    def applies(self, channel: Channel, transfer: pointer[RndvTransfer]) -> cython.int:
        return YES if transfer.source == SOURCE_HERE else NO

    def start(self, channel: Channel, transfer: pointer[RndvTransfer]) -> Step:
        transfer.op.path = transfer.envelope.path
        return landed(0)

    def step(self, channel: Channel, transfer: pointer[RndvTransfer]) -> Step:
        op, data = transfer.op, transfer.envelope.data + transfer.moved
        size: uint64_t = min(remaining(transfer), cast(uint64_t, STEP))
        if op.on_device:  # the message was salvaged after this receive had taken it
            channel.inbound.scatter(address(op.cursor), data, size)
        else:
            layout.copy(address(op.cursor), data, size, layout.SCATTER)
        return landed(size)

    def check_cts(
        self, channel: Channel, op: pointer[Op], cts: pointer[ControlFrame]
    ) -> p_const_char:
        return b"a CTS out of range"


install(LocalCopy(), wire.LOCAL_COPY, VIA_EAGER)
