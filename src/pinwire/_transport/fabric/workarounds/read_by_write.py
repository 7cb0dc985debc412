"""Serves the reads of a peer whose provider cannot be trusted with `fi_read`.

In libfabric 1.17 the TCP providers free a read twice if the connection ends while its answer is
arriving. There the reader opens its target to writing for that one read, and asks for a push. The
write lands only while the reader drives its port, so closing that port stops it, as it does a read.
"""

import cython
from cython import NULL, address, bint, cast, p_void, pointer
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.pinwire._transport.fabric import ofi
from cython.cimports.pinwire._transport.fabric.domain import Port
from cython.cimports.pinwire._transport.fabric.packets import MAX_ASKS, Packets, ReadRequest


def serve(packets: Packets, port: pointer[Port], context: p_void) -> bint:
    """False if the provider fails, or if the peer asks for memory that it has no key to."""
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
    """An empty write follows with the news: ofi_rxm crashes if a write with both is cut off."""
    ep, peer, target, key = port.ep, port.peer, ask.target, ask.target_key
    if ask.size:
        code = ofi.fi_write(ep, source, ask.size, descriptor, peer, target, key, context)
        if code:
            return code
        ask.size = 0
    return ofi.fi_writedata(ep, source, 0, descriptor, ask.number, peer, target, key, context)
