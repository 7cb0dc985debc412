"""Walks an object to be sent, or a target to be filled, and records its arrays in a `Packed`."""

from __future__ import annotations

from collections import OrderedDict
from enum import Enum

import cython
from cython import address, bint, cast, pointer, sizeof
from cython.cimports.cpython.long import PyLong_AsLongLongAndOverflow
from cython.cimports.pinwire._codec import skeleton
from cython.cimports.pinwire._codec.header import (
    MAX_DEPTH,
    MAX_ITEMS,
    REQUIRED,
    UNMATCHED,
    ArrayEntry,
    ArrayHeader,
)
from cython.cimports.pinwire._codec.key_hash import KeyHash, under_number, under_text
from cython.cimports.pinwire._codec.pack import PyUnicode_AsUTF8AndSize, PyUnicode_IS_ASCII
from cython.cimports.pinwire._codec.packed import Packed
from cython.cimports.pinwire._codec.skeleton import has_exactly
from cython.cimports.pinwire._memory import inspection
from cython.cimports.pinwire._memory.array import tensors
from cython.cimports.pinwire._util.buffer import extend_or_raise, free_buffer

from pinwire._codec import key_path
from pinwire._codec.values import attachments, classes, objects, pickling, standard
from pinwire._util import lazy
from pinwire._util.interrupts import reraise_interrupt, suppress
from pinwire.errors import LimitError

REGISTERED = cython.declare(dict, classes.by_class)
ORDERED_DICT = cython.declare(object, OrderedDict)
# After this many items, a walk counts the whole structure before it goes on. A few lists that hold
# each other many times can exceed MAX_ITEMS, and walking that far would take seconds and a
# gigabyte.
MANY_ITEMS = cython.declare(cython.Py_ssize_t, 100_000)
encode = cython.declare(object, None)


def pack(packed: Packed, value: object, may_pickle: bint, name: str | None) -> cython.int:
    """Packs a value for sending. `name` is given for an active message, and is sent with it."""
    global encode
    packed.is_target = False
    if name is None and take_bare(packed, value):
        return 0
    if encode is None:
        encode = lazy.load("msgspec").msgpack.Encoder().encode
    walk = walk_over(packed, value, may_pickle, name, None)
    if walk.pickled is not None:
        add_stream(walk, value)
    walk.values.append(walk.steps.data[: walk.steps.size])
    try:
        return packed.end_structure(encode(walk.values))
    except lazy.load("msgspec").EncodeError as error:
        raise LimitError(f"a value is too large: {error}") from None


@cython.cfunc
@cython.exceptval(-1, check=False)
def add_stream(walk: Walk, root: object) -> cython.int:
    try:
        stream = pickling.dump(walk.pickled, walk.add_unmatched, walk.arrays or ())
    except (MemoryError, LimitError):
        raise
    except Exception as error:
        reraise_interrupt(error)
        # Finding the value that failed, and its path, is slow, so it is done only after a failure.
        culprit = pickling.find_culprit(walk.pickled)
        if culprit is not None:
            walk_over(Packed(), root, True, None, (culprit, error))
        raise TypeError(f"cannot send obj: it cannot be pickled ({error})") from error
    return walk.record(skeleton.STREAM, stream)


def pack_target(packed: Packed, target: object, may_pickle: bint) -> cython.int:
    packed.is_target = True
    if is_container(target) or is_registered(target):
        walk_over(packed, target, may_pickle, None, None)
        packed.end_structure(b"")
    else:
        try:
            found = packed.add_bare(target)
        except (TypeError, ValueError) as error:
            reraise_interrupt(error)
            raise key_path.locate(error, "target", []) from None
        if not found:
            cure = f". To fill one, call {classes.line_for(type(target))} on both ends"
            raise TypeError(
                f"target must be a writable array or buffer, or a list, tuple or dict of them; "
                f"got {key_path.type_name(target)}{cure * (type(target).__module__ != 'builtins')}"
            )
    if packed.tensors is not None:
        tensors.mark_written(packed.tensors)
    return 0


def paths_by_hash(value: object, root: str) -> dict:
    """Maps the low word of each key hash in `value` to the expression that a user would write."""
    walk = Walk()
    walk.packed, walk.values, walk.trail, walk.names = Packed(), [], [], {}
    walk.may_pickle = True
    walk.packed.begin_structure()
    with suppress(Exception):  # the names only improve an error message
        walk.visit(value, KeyHash(0, 0), REQUIRED)
    return {0: root} | {low: key_path.spell(root, keys) for low, keys in walk.names.items()}


@cython.cfunc
@cython.exceptval(check=False)
def is_container(value: object) -> bint:
    kind = type(value)
    return kind is dict or kind is list or kind is tuple or kind is ORDERED_DICT


@cython.cfunc
@cython.exceptval(-1, check=False)
def is_registered(value: object) -> bint:
    return len(REGISTERED) and type(value) in REGISTERED


@cython.cfunc
@cython.exceptval(-1, check=False)
def is_weak(array_header: pointer[ArrayHeader], value: object) -> bint:
    return array_header.kind == inspection.JAX and value.weak_type


@cython.cfunc
@cython.exceptval(-2, check=False)
def count_items(
    container: object, depth: cython.int, count: cython.Py_ssize_t
) -> cython.Py_ssize_t:
    """Returns `count` plus the number of items in the container, or -1 if it nests too deep.

    It stops counting once the total is past MAX_ITEMS.
    """
    if depth == MAX_DEPTH:
        return -1
    count += len(container)
    for item in container.values() if isinstance(container, dict) else container:
        if not 0 <= count <= MAX_ITEMS:
            break
        if is_container(item):
            count = count_items(item, depth + 1, count)
    return count


@cython.cfunc
@cython.exceptval(-1, check=False)
def take_bare(packed: Packed, value: object) -> bint:
    kind = type(value)
    if is_container(value) or value is None or kind is int or kind is str or kind is float:
        return False
    if is_registered(value):
        return False
    try:
        if not packed.add_bare(value):
            return False
        if not is_weak(cast(pointer[ArrayHeader], packed.header.data), value):
            return True
        packed.clear()  # only a skeleton can mark a JAX array as weakly typed
        return False
    except (TypeError, ValueError) as error:
        reraise_interrupt(error)
        return False  # the walk pickles it, or says what is wrong


@cython.cfunc
def walk_over(
    packed: Packed, value: object, may_pickle: bint, name: str | None, failure: tuple | None
) -> Walk:
    """Walks the value into `packed`.

    `failure` is a value that could not be pickled, with its error. The walk raises when it reaches
    that value, so that the error can give its path.
    """
    walk: Walk = Walk.__new__(Walk)
    walk.failure = failure
    walk.packed, walk.may_pickle, walk.values, walk.root = packed, may_pickle, [], value
    packed.begin_structure()
    try:
        if name is not None:
            walk.step(skeleton.NAMED)
            walk.visit_plain(name)
        if not walk.visit_plain(value):
            walk.visit(value, KeyHash(0, 0), REQUIRED)
    except Exception as error:
        reraise_interrupt(error)
        root = "target" if packed.is_target else "obj"
        raise key_path.locate(error, root, (walk.keys or [])[::-1]) from error.__cause__
    return walk


@cython.cfunc
def hash_under(parent: KeyHash, key: object) -> KeyHash:
    size: cython.Py_ssize_t = 0
    overflow: cython.int = 0
    if type(key) is str and PyUnicode_IS_ASCII(key):
        text = PyUnicode_AsUTF8AndSize(key, address(size))
        return under_text(parent, 1, text, size)
    if type(key) is not int:
        key = key_path.plain_key(key)
        if type(key) is str and PyUnicode_IS_ASCII(key):
            return hash_under(parent, key)
    if type(key) is int:
        number = PyLong_AsLongLongAndOverflow(key, address(overflow))
        if not overflow:
            return under_number(parent, number)
    spelled: bytes = key_path.key_text(key).encode()
    return under_text(parent, 2, spelled, len(spelled))


@cython.final
@cython.no_gc
@cython.freelist(4)
@cython.cclass
class Walk:
    def step(self, step: cython.int) -> cython.int:
        extend_or_raise(address(self.steps), 1)[0] = step
        return 0

    def record(self, step: cython.int, value: object) -> cython.int:
        self.values.append(value)
        return self.step(step)

    def visit_plain(self, value: object) -> bint:
        """Records a None, bool, number or str. Returns False for any other value."""
        kind = type(value)
        overflow: cython.int = 0
        if kind is str:
            if not PyUnicode_IS_ASCII(value):
                try:
                    value.encode()
                except UnicodeEncodeError:
                    self.record(skeleton.RAW_STR, value.encode("utf-8", "surrogatepass"))
                    return True
        elif kind is int:
            PyLong_AsLongLongAndOverflow(value, address(overflow))
            if overflow:
                size = value.bit_length() // 8 + 1
                self.record(skeleton.LONG_INT, value.to_bytes(size, "little", signed=True))
                return True
        elif kind is complex:
            self.values.append(value.real)
            self.record(skeleton.COMPLEX, value.imag)
            return True
        elif not (kind is float or kind is bool or value is None):
            return False
        self.record(skeleton.VALUE, value)
        return True

    def visit(self, value: object, key_hash: KeyHash, role: cython.int) -> cython.int:
        if not is_container(value):
            if is_registered(value):
                return self.visit_class(
                    skeleton.REGISTERED, REGISTERED[type(value)], value, key_hash, role
                )
            return self.visit_leaf(value, key_hash, role)
        self.items += len(value)
        if self.items > MANY_ITEMS and self.root is not None:
            root, self.root = self.root, None
            if is_container(root) and count_items(root, 0, 0) > MAX_ITEMS:
                self.items = MAX_ITEMS + 1
        if self.items > MAX_ITEMS:
            raise LimitError(f"a structure may hold {cast(cython.int, MAX_ITEMS):,} items")
        self.enter(value)
        self.visit_container(value, key_hash, role)
        self.depth -= 1
        return 0

    def enter(self, value: object) -> cython.int:
        if self.depth == MAX_DEPTH:
            raise LimitError(f"a structure may nest {MAX_DEPTH} deep")
        for level in range(self.depth):
            if self.parents[level] == cast(cython.p_void, value):
                raise LimitError("a structure may not contain itself (a cycle)")
        self.parents[self.depth] = cast(cython.p_void, value)
        self.depth += 1
        return 0

    def visit_class(
        self,
        step: cython.int,
        registration: object,
        value: object,
        key_hash: KeyHash,
        role: cython.int,
    ) -> cython.int:
        self.enter(value)
        name, flatten, _, plain = cast(tuple, registration)
        try:
            flat = None if plain is None else value.__dict__
            if flat is None or not has_exactly(flat, cast(tuple, plain)[1]):
                flat = flatten(value)
        except Exception as error:
            reraise_interrupt(error)
            text = f"a {key_path.type_name(value)} that could not be flattened ({error!r})"
            raise key_path.UnsendableError(text) from error
        self.record(step, name)
        if not self.visit_plain(flat):
            self.visit(flat, key_hash, role)
        self.depth -= 1
        return 0

    def visit_container(self, value: object, key_hash: KeyHash, role: cython.int) -> cython.int:
        kind = type(value)
        count: cython.Py_ssize_t = 0
        count_at = len(self.values)  # set last, since another thread may change the length
        if kind is list or kind is tuple:
            self.record(skeleton.LIST if kind is list else skeleton.TUPLE, None)
            for item in value:
                if not self.visit_plain(item):
                    self.visit_child(count, item, key_hash, role)
                    if not count and self.pickle_whole(value, count_at):
                        return 0
                count += 1
        else:
            self.record(skeleton.DICT if kind is dict else skeleton.ORDERED, None)
            for key, item in value.items():
                if not self.packed.is_target and not self.visit_plain(key):
                    self.visit_key(key, key_hash)
                if not self.visit_plain(item):
                    self.visit_child(key, item, key_hash, role)
                count += 1
            if kind is not dict and not self.packed.is_target:
                # PyTorch keeps the layer versions of a state dict in `_metadata`.
                metadata = getattr(value, "_metadata", None)
                if not self.visit_plain(metadata):
                    self.visit(metadata, key_hash, UNMATCHED)
        self.values[count_at] = count
        return 0

    def pickle_whole(self, items: object, count_at: cython.Py_ssize_t) -> bint:
        """Pickles a list or tuple as one value if all its items need pickling, which is faster.

        It is called after the first item has been visited, and returns whether it took the list.
        """
        if self.pickled is None or self.failure is not None or len(self.values) != count_at + 1:
            return False
        if self.steps.data[self.steps.size - 1] != skeleton.PICKLE:
            return False
        if self.steps.data[self.steps.size - 2] not in (skeleton.LIST, skeleton.TUPLE):
            return False
        last = None
        for item in items:
            if type(item) is not last:
                if item is not None and not self.is_object(item):
                    return False
                last = type(item) if isinstance(item, (tuple, Enum)) else None
        self.values.pop()
        self.steps.size -= 2
        self.pickled[len(self.pickled) - 1] = items
        self.step(skeleton.PICKLE)
        return True

    def is_object(self, value: object) -> bint:
        """Returns whether an earlier value of this type has been found to need pickling.

        `__cuda_array_interface__` is checked each time, since it is the only mark of an array that
        can differ between instances of one type.
        """
        if self.objects is None or type(value) not in self.objects:
            return False
        return not hasattr(value, "__cuda_array_interface__")

    def visit_key(self, key: object, parent: KeyHash) -> cython.int:
        try:
            return self.visit(key, parent, UNMATCHED)
        except Exception:
            self.keys = [key_path.IN_KEY]
            raise

    def visit_child(
        self, key: object, value: object, parent: KeyHash, role: cython.int
    ) -> cython.int:
        try:
            key_hash = hash_under(parent, key)
            if self.names is not None:
                self.trail.append(key)
                self.names[key_hash.low] = tuple(self.trail)
            self.visit(value, key_hash, role)
            if self.names is not None:
                self.trail.pop()
        except Exception:
            if self.keys is None:
                self.keys = []
            self.keys.append(key)
            raise
        return 0

    def visit_leaf(self, value: object, key_hash: KeyHash, role: cython.int) -> cython.int:
        if self.names is not None:
            return 0
        if self.is_object(value):
            return self.pickle(value)
        header_at = self.packed.header.size + sizeof(ArrayEntry)
        try:
            entry = self.packed.add_entry(value, key_hash, role, True)
        except TypeError as error:
            reraise_interrupt(error)
            if self.packed.is_target:
                raise
            if objects.is_strings(value):
                self.step(skeleton.STRINGS)
                return self.visit(objects.split_strings(value), key_hash, UNMATCHED)
            if not self.may_pickle:
                raise
            return self.pickle(value)
        if self.packed.is_target:
            if entry < 0 and objects.looks_fillable(value, self.may_pickle):
                raise key_path.UnknownClassError(value)
            self.packed.has_objects |= entry < 0
            return 0
        if entry < 0:
            return self.visit_object(value, key_hash)
        # In a template a pickled value stays as it was, so it shares no array with the rest.
        if self.may_pickle and not self.packed.is_template:
            if self.arrays is None:
                self.arrays = []
            self.arrays.append(value)
        weak = is_weak(cast(pointer[ArrayHeader], self.packed.header.data + header_at), value)
        return self.record(skeleton.WEAK if weak else skeleton.ARRAY, entry)

    def visit_attachment(self, attachment: object, key_hash: KeyHash) -> cython.int:
        packed = self.packed
        if packed.attachments is None:
            packed.attachments = []
        packed.attachments.append(attachment)
        fd: cython.int
        for fd in attachment.descriptors:
            added = extend_or_raise(address(packed.descriptors), sizeof(cython.int))
            cast(cython.p_int, added)[0] = fd
        self.record(skeleton.ATTACHED, len(attachment.descriptors))
        return self.visit(attachment.state, key_hash, UNMATCHED)

    def visit_object(self, value: object, key_hash: KeyHash) -> cython.int:
        if type(value) is attachments.kind and (self.packed.may_attach or not self.may_pickle):
            attachment = attachments.export(value, self.packed.may_attach, self.may_pickle)
            return self.visit_attachment(attachment, key_hash)
        if self.may_pickle:
            if self.objects is None:
                self.objects = set()
            self.objects.add(type(value))
            return self.pickle(value)
        registration = standard.find(value)
        if registration is None:
            raise key_path.UnknownClassError(value)
        return self.visit_class(skeleton.STANDARD, registration, value, key_hash, UNMATCHED)

    def pickle(self, value: object) -> cython.int:
        if self.failure is not None and value is self.failure[0]:
            text = f"a {key_path.type_name(value)} that cannot be pickled ({self.failure[1]})"
            raise key_path.UnsendableError(text) from self.failure[1]
        if self.pickled is None:
            self.pickled = []
        self.pickled.append(value)
        return self.step(skeleton.PICKLE)

    def add_unmatched(self, array: object, may_tie: bint) -> int:
        return self.packed.add_entry(array, KeyHash(0, 0), UNMATCHED, may_tie)

    def __dealloc__(self) -> None:
        free_buffer(address(self.steps))
