"""Values that are not plain: pickled ones beside a Pipe, and a registered class beside a dict."""

import collections
import dataclasses
import enum

import numpy as np

from benchmarks.groups.structures import echo_structure, observation
from benchmarks.harness.checks import expect
from benchmarks.harness.peers import PINWIRE, PINWIRE_PICKLING, PIPE
from benchmarks.harness.rows import MIB, Entry, Group, Row, at_most, each

COUNT = 10_000
Point = collections.namedtuple("Point", "x y")
Action = enum.Enum("Action", "LEFT RIGHT FIRE")


@dataclasses.dataclass
class Sample:
    number: int
    weight: float


@dataclasses.dataclass
class Step:
    step: int
    obs: np.ndarray
    r: float


def objects():
    return [Sample(number, 0.5) for number in range(COUNT)]


def named_tuples():
    return [Point(number, 0.5) for number in range(COUNT)]


def enums():
    return [Action(1 + number % 3) for number in range(COUNT)]


def columns():
    return {name: np.arange(MIB, dtype=np.float64) + ord(name) for name in "abcdefgh"}


def arrow_table():
    import pyarrow

    return pyarrow.table(columns())


def pandas_frame():
    import pandas

    return pandas.DataFrame(columns())


def echo(link, count, make):
    sent, received = make(), []
    start = sent if link.first else None
    link.barrier()
    link.echo_object(start, 2 + count // 10, link.first)
    figures = link.timed(
        lambda: received.append(link.echo_object(start, count, link.first)), 2 * count
    )
    return figures, sent, received[0]


def echo_pickled(link, count, make):
    figures, sent, received = echo(link, count, make)
    expect(received == sent if type(sent) is list else received.equals(sent))
    return figures


def echo_registered(link, count):
    import pinwire

    pinwire.register(Step)
    figures, sent, received = echo(link, count, lambda: Step(**observation()))
    expect(all(np.array_equal(vars(received)[key], value) for key, value in vars(sent).items()))
    return figures


def pickled(name, title, make, limit):
    ours = Entry(PINWIRE_PICKLING, echo_pickled, make=make)
    return Row(name, title, ours, at_most(limit), each([PIPE], echo_pickled, make=make))


GROUPS = [
    Group(
        "pickles",
        "Echoed with `allow_pickle`: one-way time",
        [
            pickled("pickle-objects", "10,000 small objects", objects, 1.1),
            pickled("pickle-tuples", "10,000 named tuples", named_tuples, 1.1),
            pickled("pickle-enums", "10,000 enums", enums, 1.1),
            pickled("pickle-arrow", "An Arrow table of 64 MiB", arrow_table, 0.2),
            pickled("pickle-pandas", "A pandas frame of 64 MiB", pandas_frame, 0.2),
        ],
    ),
    Group(
        "classes",
        "An echoed dataclass that is registered: one-way time",
        [
            Row(
                "dataclass",
                "A step, 64 float32 and a reward",
                Entry(PINWIRE, echo_registered),
                at_most(1.5),
                {"as a dict": Entry(PINWIRE, echo_structure, make=observation)},
            )
        ],
    ),
]
