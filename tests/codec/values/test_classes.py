"""The standard types and registered classes, which travel without pickle."""

import dataclasses
import datetime
import decimal
import enum
import functools
import pathlib
import re
import sys
import uuid
import zoneinfo
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.values import carry, exactly, fill, run_script

import pinwire
from pinwire._codec.values import classes, standard

STANDARD = [
    set(),
    {1, "a", (2, frozenset([3]))},
    range(2**70, -5, -3),
    (slice(None, 3), ..., slice("a", 1.5, -1)),
    datetime.date(1, 2, 3),
    datetime.time(1, 2, 3, 4, datetime.UTC, fold=1),
    datetime.datetime(2024, 10, 27, 2, 30, tzinfo=zoneinfo.ZoneInfo("Europe/Oslo"), fold=1),
    datetime.datetime.max,
    datetime.timezone(datetime.timedelta(hours=-3), "west"),
    datetime.timedelta(-1, 2, 3),
    [decimal.Decimal("-0.000"), decimal.Decimal("sNaN12"), decimal.Decimal("1" * 90)],
    {uuid.UUID(int=7): pathlib.Path("a b/\udcff")},
    [pathlib.PurePosixPath("/a"), pathlib.PureWindowsPath("C:/a")],
    [torch.Size([2, 3]), torch.bfloat16],
    [np.dtype(">f4"), np.dtype("O"), np.dtype("T"), np.dtype("M8[3s]"), np.float32, np.bool_],
    np.dtype([("a", "u1"), ("b", "f8", (2,))], align=True),
]


@pytest.mark.parametrize("value", STANDARD, ids=lambda value: type(value).__name__)
@pytest.mark.parametrize("allow_pickle", [False, True])
def test_a_standard_value_arrives_as_itself(wire, value, allow_pickle):
    arrived = carry(wire.pair(allow_pickle=allow_pickle), value)
    assert type(arrived) is type(value)
    assert arrived == value if isinstance(value, set) else repr(arrived) == repr(value)


def test_standard_values_ride_beside_a_target_and_serve_as_its_keys(ends):
    key = frozenset(["a", "b", datetime.date.min])
    target = {key: np.zeros(2), "shape": torch.Size([1])}
    status = fill(ends, {"shape": torch.Size([2]), key: np.ones(2)}, target)
    assert target[key].all() and status.value["shape"] == (2,)


@pytest.fixture(autouse=True)
def registry():
    tables = classes.by_class, classes.by_name, classes._owners
    before = [dict(table) for table in tables]
    yield
    for table, saved in zip(tables, before, strict=True):
        table.clear()
        table.update(saved)


@dataclasses.dataclass
class Step:
    obs: object
    reward: float = 0.0


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    name: str


@dataclasses.dataclass
class Derived:
    size: int

    def __post_init__(self):
        self.size *= 2
        self.half = self.size // 2

    @functools.cached_property
    def lock(self):
        return object()


class Pair(NamedTuple):
    left: object
    right: object


class Colour(enum.IntEnum):
    RED = 1


class Mode(enum.Flag):
    READ, WRITE = 1, 2


class Box:
    def __init__(self, content):
        self.content = content


def register_box(flatten=lambda box: box.content, unflatten=Box):
    pinwire.register(Box, flatten, unflatten)


def test_dataclasses_named_tuples_and_enums_need_one_line(ends):
    for kind in Step, Frozen, Pair, Colour, Mode:
        assert pinwire.register(kind) is kind
    value = [Pair(Step(np.arange(3), 1.5), {Frozen("a"): Colour.RED}), Mode(3), Mode(0), {Mode(1)}]
    assert repr(carry(ends, value)) == repr(value)
    assert carry(ends, Colour.RED) is Colour.RED


def test_init_does_not_run_again_and_what_it_set_arrives(ends):
    pinwire.register(name="derived")(Derived)
    value = Derived(4)
    assert value.lock
    assert vars(carry(ends, value)) == {"size": 8, "half": 4}


@pytest.mark.parametrize("allow_pickle", [False, True])
def test_the_arrays_inside_a_registered_target_are_filled(wire, allow_pickle):
    ends = wire.pair(allow_pickle=allow_pickle)
    pinwire.register(Step), pinwire.register(Pair), register_box()
    ours, theirs = (Step(Pair(make(3), Box(make(50_000))), 1.0) for make in (np.zeros, np.ones))
    value = fill(ends, theirs, ours).value
    assert ours.obs.left.all() and ours.obs.right.content.all()
    assert value.obs.left is ours.obs.left
    with pytest.raises(pinwire.MismatchError, match=re.escape('target["obs"]["left"] is float64')):
        fill(ends, Step(Pair(np.ones(4), theirs.obs.right)), ours)


@pytest.mark.parametrize(
    ("value", "line"), [(Step(1), "register(Step)"), (Box(1), "register(Box, flatten, unflatten)")]
)
def test_a_refusal_shows_the_line_that_would_send_it(ends, value, line):
    with pytest.raises(TypeError, match=re.escape(f"pinwire.{line}")):
        ends[0].send([value])
    with pytest.raises(TypeError, match=re.escape(f"pinwire.{line}")):
        ends[0].recv_into(value)


def test_what_register_refuses():
    pinwire.register(Step)
    pinwire.register(Step)
    stranger = dataclasses.make_dataclass("Step", ["obs"])
    with pytest.raises(ValueError, match="name="):
        pinwire.register(stranger)
    pinwire.register(stranger, name="other")
    mapping = dataclasses.make_dataclass("Mapping", ["a"], bases=(dict,))
    for arguments in [Box], [Box, vars], [Step(1)], [mapping]:
        with pytest.raises(TypeError):
            pinwire.register(*arguments)
    with pytest.raises(ValueError, match="as it is"):
        pinwire.register(dict, list, dict)


def test_a_class_of_the_main_module_reaches_a_spawned_child(tmp_path):
    script = tmp_path / "main.py"
    script.write_text("""
import dataclasses, multiprocessing, pinwire
@pinwire.register
@dataclasses.dataclass
class Job:
    size: int
def double(conn):
    conn.send(Job(2 * conn.recv().size))
if __name__ == "__main__":
    near, far = pinwire.pair()
    multiprocessing.get_context("spawn").Process(target=double, args=[far]).start()
    near.send(Job(2))
    assert near.recv(timeout=60) == Job(4)
""")
    run_script("import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')", script)


def test_an_unregistered_name_fails_its_message_alone_and_imports_nothing(ends):
    pinwire.register(Step, name="antigravity.fly"), pinwire.register(Frozen)
    ends[0].send({"step": Step(np.ones(2)), Frozen("key"): {Frozen("member")}})
    classes.by_name.clear()
    with pytest.raises(pinwire.UnavailableError, match=r"antigravity\.fly.*register") as caught:
        ends[1].recv()
    assert exactly(caught.value.value["step"]) == exactly({"obs": np.ones(2), "reward": 0.0})
    assert "antigravity" not in sys.modules
    assert carry(ends, "next") == "next"


@pytest.mark.parametrize(
    "flat",
    [5, {}, {"obs": 1}, {"obs": 1, "reward": 2, "more": 3}]
    + [
        {"obs": 1, "reward": 2, "__dict__": other} for other in (1, {"__class__": 1}, ["a"], {1: 2})
    ],
    ids=str,
)
def test_a_hostile_flattened_value_fails_its_message_alone(ends, flat):
    pinwire.register(Step, lambda step: flat, Step)
    ends[0].send(Step(1))
    pinwire.register(Step)
    with pytest.raises(pinwire.UnavailableError, match="'Step', which could not be unflattened"):
        ends[1].recv()
    assert carry(ends, Step(1)) == Step(1)


def test_a_flatten_or_unflatten_that_raises_is_named(ends):
    register_box(lambda box: 1 / box.content, lambda flat: {}[flat])
    with pytest.raises(TypeError, match=r"obj\[0\]: .*Box.*ZeroDivisionError"):
        ends[0].send([Box(0)])
    with pytest.raises(pinwire.UnavailableError, match="KeyError") as caught:
        carry(ends, [Box(2)])
    assert caught.value.value == [0.5] and isinstance(caught.value.__cause__, KeyError)
    assert carry(ends, "next") == "next"


def test_a_cycle_or_an_endless_flatten_is_refused(ends):
    pinwire.register(Step), register_box(lambda box: Box(box))
    step = Step([])
    step.obs.append(step)
    with pytest.raises(pinwire.LimitError, match="cycle"):
        ends[0].send(step)
    with pytest.raises(pinwire.LimitError, match="nest"):
        ends[0].send(Box(1))


PLAIN = st.none() | st.integers() | st.floats() | st.text(max_size=8) | st.just(np.ones(2))
FLATTENED = st.recursive(PLAIN, lambda inner: st.lists(inner, max_size=9), max_leaves=12)


@pytest.mark.parametrize("name", standard.by_name)
def test_any_flattened_value_of_a_standard_type_gives_a_value_or_an_error(ends, name, monkeypatch):
    @settings(max_examples=25)
    @given(FLATTENED)
    def check(flat):
        forged = classes.Registration(name, lambda box: flat, None)
        monkeypatch.setitem(standard._by_class, Box, forged)
        try:
            assert not isinstance(carry(ends, Box(0)), Box)
        except pinwire.UnavailableError as error:
            assert exactly(error.value) == exactly(flat)

    check()
    assert carry(ends, "next") == "next"


def test_no_attribute_of_a_dataclass_is_dropped_in_silence(wire):
    class Base:
        __slots__ = ("extra",)

    @pinwire.register
    @dataclasses.dataclass
    class Full(Base):
        number: int

        def act(self):
            pass

    ends, value = wire.pair(), Full(1)
    value.extra = 7
    arrived = carry(ends, value)
    assert (arrived.number, arrived.extra) == (1, 7)
    value.act = "hides the method"
    with pytest.raises(TypeError, match="'act' hides a method"):
        ends[0].send(value)


def test_an_enum_member_without_a_name_is_refused_by_its_sender(wire):
    @pinwire.register
    class Open(enum.IntEnum):
        KNOWN = 1

        @classmethod
        def _missing_(cls, value):
            member = int.__new__(cls, value)
            member._name_, member._value_ = None, value
            return member

    with pytest.raises(TypeError, match="5 is no named member"):
        wire.pair()[0].send(Open(5))
