"""A queue in order of age, where the oldest node with a given tag is found in constant time."""

import cython
from cython import NULL, address, cast, pointer, sizeof
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.pinwire._protocol.match_queue import (
    List,
    Node,
    Queue,
    Tag,
    distance,
    insert_after,
    remove,
)


def insert_by_age(nodes: pointer[List], node: pointer[Node], near: pointer[Node]) -> cython.void:
    """Inserts a node by its `order`, searching from the closest of the two ends and `near`."""
    before: pointer[Node] = nodes.last
    if before != NULL and node.order < before.order:
        if distance(nodes.first, node) < distance(before, node):
            before = nodes.first
        if near != NULL and distance(near, node) < distance(before, node):
            before = near
        while before != NULL and before.order > node.order:
            before = before.prev
        while before != NULL and before.next.order < node.order:
            before = before.next
    insert_after(nodes, before, node)


def enqueue(queue: pointer[Queue], node: pointer[Node]) -> cython.void:
    near = queue.returned
    insert_by_age(address(queue.nodes), node, near)
    if node.next != NULL:
        queue.returned = node
    link = find_place(queue, node.tag)
    oldest = link[0]
    if oldest == NULL:
        node.twin_prev = node.twin_next = link[0] = node
        node.chain = NULL
        queue.tags += 1
        if queue.tags > queue.bucket_mask + 4:
            grow(queue)
        return
    before = oldest.twin_prev
    if node.order < oldest.order:
        node.chain = oldest.chain
        link[0] = node
    elif node.order < before.order:
        before = twin_before(node, oldest, near)
    node.twin_prev, node.twin_next = before, before.twin_next
    before.twin_next = node
    node.twin_next.twin_prev = node


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def twin_before(node: pointer[Node], oldest: pointer[Node], near: pointer[Node]) -> pointer[Node]:
    """Finds the predecessor of a node that is neither the oldest nor the newest of its tag."""
    before: pointer[Node] = oldest.twin_prev
    if distance(oldest, node) < distance(before, node):
        before = oldest
    is_twin: cython.bint = near != NULL and near.tag.low == node.tag.low
    if is_twin and near.tag.high == node.tag.high and distance(near, node) < distance(before, node):
        before = near
    while before.order > node.order:
        before = before.twin_prev
    while before.twin_next.order < node.order:
        before = before.twin_next
    return before


def dequeue(queue: pointer[Queue], node: pointer[Node]) -> cython.void:
    if queue.returned == node:
        queue.returned = NULL
    remove(address(queue.nodes), node)
    link = find_place(queue, node.tag)
    if node.twin_next == node:
        link[0] = node.chain
        queue.tags -= 1
        if queue.tags == 0 and queue.buckets != NULL:
            free(queue.buckets)
            queue.buckets, queue.bucket_mask = NULL, 0
        return
    node.twin_prev.twin_next = node.twin_next
    node.twin_next.twin_prev = node.twin_prev
    if link[0] == node:
        node.twin_next.chain = node.chain
        link[0] = node.twin_next


def oldest_with(queue: pointer[Queue], tag: Tag) -> pointer[Node]:
    return find_place(queue, tag)[0]


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def find_place(queue: pointer[Queue], tag: Tag) -> pointer[pointer[Node]]:
    """Returns the pointer to the tag's oldest node, or the NULL one at the end of its bucket."""
    link = address(queue.only_bucket)
    if queue.buckets != NULL:
        # Consecutive tags stay neighbours in memory; the other bits are mixed.
        odd: uint64_t = 0x9E3779B97F4A7C15
        mixed: uint64_t = ((tag.low >> 6) + tag.high * odd) * odd
        mixed = (mixed ^ mixed >> 32) * odd
        link = queue.buckets + ((tag.low + (mixed >> 32)) & queue.bucket_mask)
    while link[0] != NULL and (link[0].tag.low != tag.low or link[0].tag.high != tag.high):
        link = address(link[0].chain)
    return link


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def grow(queue: pointer[Queue]) -> cython.void:
    """Enlarges the hash table. If memory runs out, the queue stays correct but is slower."""
    count: uint64_t = max(64, 4 * (queue.bucket_mask + 1))
    buckets = cast(pointer[pointer[Node]], calloc(count, sizeof(pointer[Node])))
    if buckets == NULL:
        return
    free(queue.buckets)
    queue.buckets, queue.bucket_mask, queue.only_bucket = buckets, count - 1, NULL
    node = queue.nodes.first
    while node != NULL:
        link = find_place(queue, node.tag)
        if link[0] == NULL:
            node.chain = NULL
            link[0] = node
        node = node.next
