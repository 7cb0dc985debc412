"""An index of address ranges that needs no GIL: an interval tree, balanced as a treap.

Most searches ask for a range by its own start, so a hash table answers those without a walk.
"""

import cython
from cython import NULL, address, bint, cast, p_char, pointer, sizeof
from cython.cimports.libc.stdint import uint32_t, uint64_t, uintptr_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.libc.string import memset
from cython.cimports.pinwire._linux.memcpy import prefetch
from cython.cimports.pinwire._memory.cache.interval_tree import Index, Range
from cython.cimports.pinwire._util.splitmix import scramble


def add(index: pointer[Index], item: pointer[Range]) -> cython.void:
    index.additions += 1
    item.rank = cast(uint32_t, scramble(index.additions))
    item.left = item.right = NULL
    index.root = attach(index.root, item)
    index.count += 1
    if index.count > index.bucket_count:
        size = prime_above(2 * index.count + 16)
        grown = cast(pointer[pointer[Range]], calloc(size, sizeof(pointer[Range])))
        if grown != NULL:  # if out of memory, keep the old buckets: searches are only slower
            free(index.buckets)
            index.buckets, index.bucket_count = grown, size
            fill_buckets(index, index.root)
            return
    if index.bucket_count:
        put_in_bucket(index, item)


def remove(index: pointer[Index], item: pointer[Range]) -> cython.void:
    index.root = detach(index.root, item)
    index.count -= 1
    if index.bucket_count:
        link = bucket_of(index, item.start)
        while link[0] != item:
            link = address(link[0].same_bucket)
        link[0] = item.same_bucket


def clear(index: pointer[Index]) -> cython.void:
    """Frees the index's own memory. The ranges belong to the caller."""
    free(index.buckets)
    memset(index, 0, sizeof(Index))


def fetch_ahead(index: pointer[Index], start: uint64_t) -> cython.void:
    """Prefetches the range that starts at `start`, and the struct that it is embedded in."""
    if index.bucket_count:
        item = cast(uintptr_t, bucket_of(index, start)[0])  # prefetching NULL is harmless
        for offset in range(-64, 192, 64):
            prefetch(cast(p_char, item + offset))


def containing(
    index: pointer[Index], space: cython.int, start: uint64_t, end: uint64_t
) -> pointer[Range]:
    item: pointer[Range] = bucket_of(index, start)[0] if index.bucket_count else NULL
    while item != NULL:
        if item.start == start and item.end >= end and item.space == space:
            return item
        item = item.same_bucket
    return search(index.root, space, start, end, NULL)


def overlapping(
    index: pointer[Index], space: cython.int, start: uint64_t, end: uint64_t, after: pointer[Range]
) -> pointer[Range]:
    """Returns the first overlapping range, or the next one after `after` if that is not NULL.

    `after` may have been removed from the index in the meantime.
    """
    return search(index.root, space, end - 1, start + 1, after)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def search(
    node: pointer[Range],
    space: cython.int,
    latest_start: uint64_t,
    least_end: uint64_t,
    after: pointer[Range],
) -> pointer[Range]:
    while node != NULL and node.reach >= least_end:
        if node.space > space or (node.space == space and node.start > latest_start):
            node = node.left
            continue
        if node.space == space and (after == NULL or precedes(after, node)):
            found = search(node.left, space, latest_start, least_end, after)
            if found != NULL:
                return found
            if node.end >= least_end:
                return node
        node = node.right
    return NULL


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def precedes(first: pointer[Range], second: pointer[Range]) -> bint:
    if first.space != second.space:
        return first.space < second.space
    if first.start != second.start:
        return first.start < second.start
    return cast(uintptr_t, first) < cast(uintptr_t, second)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def measure(node: pointer[Range]) -> pointer[Range]:
    node.reach = node.end
    if node.left != NULL:
        node.reach = max(node.reach, node.left.reach)
    if node.right != NULL:
        node.reach = max(node.reach, node.right.reach)
    return node


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def attach(node: pointer[Range], item: pointer[Range]) -> pointer[Range]:
    """Returns the subtree's new root, as do `detach` and `join`."""
    if node == NULL:
        return measure(item)
    if precedes(item, node):
        child = attach(node.left, item)
        if child.rank > node.rank:
            node.left = child.right
            child.right = measure(node)
            return measure(child)
        node.left = child
    else:
        child = attach(node.right, item)
        if child.rank > node.rank:
            node.right = child.left
            child.left = measure(node)
            return measure(child)
        node.right = child
    return measure(node)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def detach(node: pointer[Range], item: pointer[Range]) -> pointer[Range]:
    if node == item:
        return join(node.left, node.right)
    if precedes(item, node):
        node.left = detach(node.left, item)
    else:
        node.right = detach(node.right, item)
    return measure(node)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def join(left: pointer[Range], right: pointer[Range]) -> pointer[Range]:
    if left == NULL:
        return right
    if right == NULL:
        return left
    if left.rank > right.rank:
        left.right = join(left.right, right)
        return measure(left)
    right.left = join(left, right.left)
    return measure(right)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def prime_above(number: uint64_t) -> uint64_t:
    number += 1
    divisor: uint64_t = 2
    while divisor * divisor <= number:
        if number % divisor:
            divisor += 1
        else:
            number, divisor = number + 1, 2
    return number


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def bucket_of(index: pointer[Index], start: uint64_t) -> pointer[pointer[Range]]:
    """Adjacent pages get adjacent buckets, and the prime bucket count spreads other strides."""
    return index.buckets + (start >> 12 | start << 52) % index.bucket_count


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def fill_buckets(index: pointer[Index], node: pointer[Range]) -> cython.void:
    while node != NULL:
        put_in_bucket(index, node)
        fill_buckets(index, node.left)
        node = node.right


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def put_in_bucket(index: pointer[Index], item: pointer[Range]) -> cython.void:
    bucket = bucket_of(index, item.start)
    item.same_bucket = bucket[0]
    bucket[0] = item
