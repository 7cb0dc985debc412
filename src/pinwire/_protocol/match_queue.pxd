from libc.stdint cimport uint64_t

cdef struct Tag:
    uint64_t low
    uint64_t high

cdef struct Selector:
    Tag tag  # already masked
    Tag mask

cdef struct Node:
    Tag tag
    Node* chain      # in the oldest node of each tag: the next tag in the bucket
    Node* twin_prev  # a circular list of the nodes with this tag, by age
    Node* twin_next
    Node* prev
    Node* next
    uint64_t order

# All zeros is an empty list, and an empty queue.
cdef struct List:
    Node* first
    Node* last

cdef struct Queue:
    List nodes
    Node** buckets  # NULL while `only_bucket` is enough
    Node* only_bucket
    uint64_t bucket_mask
    uint64_t tags
    Node* returned  # the last node that was reinserted before the end, or NULL

cdef void insert_by_age(List* nodes, Node* node, Node* near) noexcept nogil
cdef void enqueue(Queue* queue, Node* node) noexcept nogil
cdef void dequeue(Queue* queue, Node* node) noexcept nogil
cdef Node* oldest_with(Queue* queue, Tag tag) noexcept nogil


cdef inline bint is_exact(Selector* selector) noexcept nogil:
    return selector.mask.low == ~(<uint64_t>0) and selector.mask.high == 0xFFFFFFFFULL


cdef inline Tag masked(Tag tag, Tag mask) noexcept nogil:
    return Tag(tag.low & mask.low, tag.high & mask.high)


cdef inline uint64_t distance(Node* first, Node* second) noexcept nogil:
    return max(first.order, second.order) - min(first.order, second.order)


cdef inline bint matches(Selector* selector, Tag tag) noexcept nogil:
    return (
        tag.low & selector.mask.low == selector.tag.low
        and tag.high & selector.mask.high == selector.tag.high
    )


cdef inline void insert_after(List* nodes, Node* before, Node* node) noexcept nogil:
    # Inserts at the front if `before` is NULL.
    node.prev = before
    if before == NULL:
        node.next = nodes.first
        nodes.first = node
    else:
        node.next = before.next
        before.next = node
    if node.next == NULL:
        nodes.last = node
    else:
        node.next.prev = node


cdef inline void append(List* nodes, Node* node) noexcept nogil:
    insert_after(nodes, nodes.last, node)


cdef inline void remove(List* nodes, Node* node) noexcept nogil:
    if node.prev == NULL:
        nodes.first = node.next
    else:
        node.prev.next = node.next
    if node.next == NULL:
        nodes.last = node.prev
    else:
        node.next.prev = node.prev
