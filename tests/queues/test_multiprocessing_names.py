"""`pinwire.multiprocessing` has every name of the standard module, and changes none of them."""

import importlib
import multiprocessing
import subprocess
import sys

import pytest

import pinwire.multiprocessing as mp

OWN = {"Pipe", "Queue", "SimpleQueue", "JoinableQueue", "Pool", "Process", "Manager", "get_context"}

UNCHANGED = """
import concurrent.futures.process, copyreg, multiprocessing.pool, multiprocessing.queues, os, sys
from multiprocessing import context, reduction
import numpy, pinwire

def state():
    modules = [module for name, module in sys.modules.items() if name in names]
    spaces = [vars(module) for module in modules]
    spaces += [vars(kind) for space in spaces for kind in space.values() if isinstance(kind, type)]
    spaces += context._concrete_contexts, reduction.ForkingPickler._extra_reducers
    threads = os.listdir("/proc/self/task")
    return [dict(space) for space in [*spaces, copyreg.dispatch_table]], threads

names = {name for name in sys.modules if name.startswith(("multiprocessing", "concurrent"))}
before = state()
import pinwire.multiprocessing as mp
from pinwire.multiprocessing import ProcessPoolExecutor, pool
assert state() == before and mp.get_start_method(allow_none=True) is None

mp.set_start_method("spawn")
assert multiprocessing.get_start_method() == "spawn" and mp.get_context() is mp.get_context("spawn")
"""


def test_every_name_is_the_standard_one_or_replaces_it():
    assert set(mp.__all__) == {*multiprocessing.__all__, "ProcessPoolExecutor"}
    differing = {
        name
        for name in multiprocessing.__all__
        if getattr(mp, name) != getattr(multiprocessing, name)
    }
    assert differing == OWN
    assert mp.SUBDEBUG == multiprocessing.SUBDEBUG and mp.util is multiprocessing.util
    with pytest.raises(AttributeError, match="no attribute 'Queu'"):
        _ = mp.Queu


@pytest.mark.parametrize("name", ["connection", "context", "pool", "queues"])
def test_a_submodule_has_every_standard_name(name):
    standard, own = importlib.import_module(f"multiprocessing.{name}"), getattr(mp, name)
    assert own is importlib.import_module(f"pinwire.multiprocessing.{name}")
    assert [one for one in dir(standard) if one[0] != "_" and not hasattr(own, one)] == []


@pytest.mark.parametrize(
    "name", ["dummy", "managers", "shared_memory", "sharedctypes", "synchronize"]
)
def test_the_other_documented_submodules_are_the_standard_ones(name):
    own = importlib.import_module(f"pinwire.multiprocessing.{name}")
    assert own is importlib.import_module(f"multiprocessing.{name}") is getattr(mp, name)


def test_a_context_is_a_standard_one_of_its_start_method(context):
    standard = multiprocessing.get_context(context.get_start_method())
    assert isinstance(context, type(standard)) and issubclass(context.Process, standard.Process)
    assert context.Process().name.startswith(standard.Process.__name__)
    assert type(context.get_context("fork").Queue()) is mp.queues.Queue
    with pytest.raises(ValueError, match="cannot find context for 'other'"):
        context.get_context("other")


def test_importing_changes_nothing_and_the_start_method_is_the_programs():
    subprocess.run([sys.executable, "-c", UNCHANGED], check=True, timeout=60)
