"""Emulates reads with writes, for a peer whose provider has an unsafe `fi_read`.

In libfabric 1.17 the TCP providers free a read twice if the connection ends while its response is
arriving. With those, the reader registers its target for one remote write and asks the peer to
write the data. The write lands only while the reader drives its port, so closing that port stops
it, just as it stops a read.
"""

import cython
from cython import NULL, address, bint, cast, p_void, pointer
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.pinwire._transport.fabric import ofi
from cython.cimports.pinwire._transport.fabric.domain import Port
from cython.cimports.pinwire._transport.fabric.packets import MAX_ASKS, Packets, ReadRequest


def serve(packets: Packets, port: pointer[Port], context: p_void) -> bint:
    """Returns False if the provider fails, or if the peer asks for memory outside its keys."""
    while packets.asks_served < packets.asks_heard:
        ask = address(packets.asks[packets.asks_served % MAX_ASKS])
        if ask.port == packets.epoch >> 32:
            entry = packets.domain.find_shown(ask.source_key)
            if entry == NULL:
                return False
            start: uint64_t = ask.source + entry.origin
            if not entry.start <= start <= entry.end or ask.size > entry.end - start:
                return False
            code = push(port, ask, cast(p_void, start), entry.descriptor, context)
            if code:
                return code == -ofi.FI_EAGAIN
        packets.asks_served += 1
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def push(
    port: pointer[Port],
    ask: pointer[ReadRequest],
    source: p_void,
    descriptor: p_void,
    context: p_void,
) -> cython.ssize_t:
    """Writes the data, and then signals completion with an empty write that carries CQ data.

    They are separate because ofi_rxm crashes if a write that carries both is cut off.
    """
    ep, peer, target, key = port.ep, port.peer, ask.target, ask.target_key
    if ask.size:
        code = ofi.fi_write(ep, source, ask.size, descriptor, peer, target, key, context)
        if code:
            return code
        ask.size = 0
    return ofi.fi_writedata(ep, source, 0, descriptor, ask.number, peer, target, key, context)
