"""Finds the oldest matching message or receive, without scanning all the others.

Under a fixed mask, matching is a look-up of the masked tag. So receives are queued by their mask,
and messages get an index for each mask that has once needed a long search.
"""

import cython
from cython import NULL, address, bint, cast, pointer, sizeof
from cython.cimports.libc.stdlib import calloc, free, malloc
from cython.cimports.pinwire._protocol import match_queue
from cython.cimports.pinwire._protocol.channel import Masked, Matcher
from cython.cimports.pinwire._protocol.match_index import MAX_INDEXES, SHORT_SEARCH, Proxy
from cython.cimports.pinwire._protocol.match_queue import Node, Selector, Tag
from cython.cimports.pinwire._protocol.op import Envelope, Op


def post(matcher: pointer[Matcher], op: pointer[Op]) -> bint:
    """Adds a receive to the queue for its mask. Returns False if memory runs out."""
    op.node.tag, mask = op.recv.selector.tag, op.recv.selector.mask
    if not mask.low | mask.high:
        match_queue.insert_by_age(address(matcher.wildcard_receives), address(op.node), NULL)
    elif match_queue.is_exact(address(op.recv.selector)):
        match_queue.enqueue(address(matcher.exact_receives), address(op.node))
    else:
        link = link_to(address(matcher.masked_receives), mask)
        if link[0] == NULL:
            link[0] = cast(pointer[Masked], calloc(1, sizeof(Masked)))
            if link[0] == NULL:
                return False
            link[0].mask = mask
        match_queue.enqueue(address(link[0].queue), address(op.node))
    return True


def unpost(matcher: pointer[Matcher], op: pointer[Op]) -> cython.void:
    if not op.recv.selector.mask.low | op.recv.selector.mask.high:
        match_queue.remove(address(matcher.wildcard_receives), address(op.node))
    elif match_queue.is_exact(address(op.recv.selector)):
        match_queue.dequeue(address(matcher.exact_receives), address(op.node))
    else:
        link = link_to(address(matcher.masked_receives), op.recv.selector.mask)
        receives: pointer[Masked] = link[0]
        match_queue.dequeue(address(receives.queue), address(op.node))
        if receives.queue.nodes.first == NULL:
            link[0] = receives.next
            free(receives)


def oldest_receive(matcher: pointer[Matcher], tag: Tag) -> pointer[Op]:
    oldest: pointer[Node] = match_queue.oldest_with(address(matcher.exact_receives), tag)
    node: pointer[Node] = matcher.wildcard_receives.first
    receives: pointer[Masked] = matcher.masked_receives
    while True:
        if node != NULL and (oldest == NULL or node.order < oldest.order):
            oldest = node
        if receives == NULL:
            return cast(pointer[Op], oldest)
        node = match_queue.oldest_with(
            address(receives.queue), match_queue.masked(tag, receives.mask)
        )
        receives = receives.next


def any_receive(matcher: pointer[Matcher]) -> pointer[Op]:
    if matcher.wildcard_receives.first != NULL:
        return cast(pointer[Op], matcher.wildcard_receives.first)
    if matcher.masked_receives != NULL:
        return cast(pointer[Op], matcher.masked_receives.queue.nodes.first)
    return cast(pointer[Op], matcher.exact_receives.nodes.first)


def enqueue(matcher: pointer[Matcher], envelope: pointer[Envelope]) -> cython.void:
    match_queue.enqueue(address(matcher.messages), address(envelope.node))
    envelope.proxies = NULL
    index: pointer[Masked] = matcher.indexes
    while index != NULL and add_proxy(index, envelope):
        index = index.next
    if index != NULL:
        drop_indexes(matcher)


def dequeue(matcher: pointer[Matcher], envelope: pointer[Envelope]) -> cython.void:
    match_queue.dequeue(address(matcher.messages), address(envelope.node))
    if matcher.indexes != NULL:
        drop_proxies(envelope)
        if matcher.messages.nodes.first == NULL:
            drop_indexes(matcher)


def oldest_message(matcher: pointer[Matcher], selector: pointer[Selector]) -> pointer[Envelope]:
    if match_queue.is_exact(selector):
        return cast(
            pointer[Envelope], match_queue.oldest_with(address(matcher.messages), selector.tag)
        )
    node: pointer[Node] = matcher.messages.nodes.first
    passed: cython.size_t = 0
    while node != NULL and not match_queue.matches(selector, node.tag):
        node = node.next
        passed += 1
        index: pointer[Masked] = NULL
        if passed == SHORT_SEARCH:
            index = index_for(matcher, selector.mask)
        if index != NULL:
            proxy = cast(
                pointer[Proxy], match_queue.oldest_with(address(index.queue), selector.tag)
            )
            return NULL if proxy == NULL else proxy.envelope
    return cast(pointer[Envelope], node)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def link_to(first: pointer[pointer[Masked]], mask: Tag) -> pointer[pointer[Masked]]:
    """Returns the pointer to the mask's queue, or the NULL one at the end of the list."""
    while first[0] != NULL and (first[0].mask.low != mask.low or first[0].mask.high != mask.high):
        first = address(first[0].next)
    return first


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def index_for(matcher: pointer[Matcher], mask: Tag) -> pointer[Masked]:
    """Returns the mask's index, building it if needed.

    Returns NULL if there are too many indexes or memory runs out. The caller then scans the queue.
    """
    link = link_to(address(matcher.indexes), mask)
    if link[0] != NULL:
        return link[0]
    index: pointer[Masked] = matcher.indexes
    for _ in range(MAX_INDEXES - 1):
        index = NULL if index == NULL else index.next
    if index == NULL:
        link[0] = cast(pointer[Masked], calloc(1, sizeof(Masked)))
    index = link[0]
    if index == NULL:
        return NULL
    index.mask = mask
    node: pointer[Node] = matcher.messages.nodes.first
    while node != NULL:
        if not add_proxy(index, cast(pointer[Envelope], node)):
            drop_indexes(matcher)
            return NULL
        node = node.next
    return index


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def add_proxy(index: pointer[Masked], envelope: pointer[Envelope]) -> bint:
    proxy = cast(pointer[Proxy], malloc(sizeof(Proxy)))
    if proxy == NULL:
        return False
    proxy.node.tag = match_queue.masked(envelope.node.tag, index.mask)
    proxy.node.order, proxy.envelope, proxy.index = envelope.node.order, envelope, index
    proxy.next = cast(pointer[Proxy], envelope.proxies)
    envelope.proxies = proxy
    match_queue.enqueue(address(index.queue), address(proxy.node))
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def drop_proxies(envelope: pointer[Envelope]) -> cython.void:
    while envelope.proxies != NULL:
        proxy = cast(pointer[Proxy], envelope.proxies)
        envelope.proxies = proxy.next
        match_queue.dequeue(address(proxy.index.queue), address(proxy.node))
        free(proxy)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def drop_indexes(matcher: pointer[Matcher]) -> cython.void:
    node: pointer[Node] = matcher.messages.nodes.first
    while node != NULL:
        drop_proxies(cast(pointer[Envelope], node))
        node = node.next
    while matcher.indexes != NULL:
        index: pointer[Masked] = matcher.indexes
        matcher.indexes = index.next
        free(index)
