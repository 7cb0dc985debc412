"""Runs CPython's own tests of queues, pipes, pools and the executor on pinwire.multiprocessing.

They are imported from the interpreter's `test` package, and find pinwire's classes in place of the
standard ones. A test may fail only if it is listed here with the difference that it meets.
"""

import faulthandler
import importlib
import importlib.util
import multiprocessing
import subprocess
import sys
import types
import unittest
from collections import Counter
from concurrent import futures

import click

import pinwire.multiprocessing as mp

METHODS = ("fork", "spawn", "forkserver")
SECONDS_FOR_A_TEST = 120

GROUPS = {
    "connections": (
        "_TestConnection",
        "_TestPoll",
        "_TestPollEintr",
        "_TestPicklingConnections",
        "_TestListener",
        "_TestListenerClient",
        "TestWait",
        "TestTimeouts",
        "TestIgnoreEINTR",
        "TestInvalidHandle",
    ),
    "queues": ("_TestQueue", "TestSimpleQueue", "TestStdinBadfiledescriptor"),
    "pools": (
        "_TestPool",
        "_TestPoolWorkerErrors",
        "_TestPoolWorkerLifetime",
        "TestPoolNotLeakOnFailure",
        "TestInitializers",
    ),
    "processes": ("_TestProcess", "_TestSubclassingProcess"),
}
EXECUTOR_MODULES = ("as_completed", "deadlock", "init", "process_pool", "shutdown", "wait")

_ONLY_FOR_WAITING = "a listed difference: an end's fileno() is only for waiting"
_NO_FEEDER = "a listed difference: put raises pickling errors itself"
EXPECTED_FAILURES = {
    "test_fd_transfer": _ONLY_FOR_WAITING,
    "test_large_fd_transfer": _ONLY_FOR_WAITING,
    "test_missing_fd_transfer": _ONLY_FOR_WAITING,
    "test_queue_feeder_donot_stop_onexc": _NO_FEEDER,
    "test_queue_feeder_on_queue_feeder_error": _NO_FEEDER,
    "test_ignore": "a listed difference: a large send does not wait, so its sender may be gone",
    "test_closed_queue_empty_exceptions": "a listed difference: empty() answers after close()",
    "test_python_finalization_error": "a listed difference: no feeder thread, so none can fail",
}


def load(method):
    """Yields each test and its group."""
    suite = importlib.import_module("test._test_multiprocessing")
    suite.multiprocessing, suite.wait = mp, mp.connection.wait
    own = {name: getattr(mp, name) for name in ("Pool", "Pipe", "Queue", "JoinableQueue")}
    own |= {"Process": mp.Process, "connection": mp.connection}
    for name, value in own.items():
        setattr(suite.ProcessesMixin, name, value)
    for group, names in GROUPS.items():
        for name in filter(vars(suite).__contains__, names):
            kind = getattr(suite, name)
            if name.startswith("_"):
                kind = derive(kind, suite.ProcessesMixin, unittest.TestCase)
            yield from ((group, test) for test in tests_of(kind))

    if not importlib.util.find_spec("test.test_concurrent_futures"):
        print("This interpreter was installed without the executor's tests: try WITH=python3.13")
        return
    util = importlib.import_module("test.test_concurrent_futures.util")
    mixin = getattr(util, f"ProcessPool{method.capitalize()}Mixin")
    mixin.executor_type = mp.ProcessPoolExecutor
    package = types.SimpleNamespace(**vars(futures) | {"ProcessPoolExecutor": mixin.executor_type})
    package.ThreadPoolExecutor = futures.ThreadPoolExecutor
    for name in EXECUTOR_MODULES:
        module = importlib.import_module(f"test.test_concurrent_futures.test_{name}")
        module.futures = package
        for kind in list(vars(module).values()):
            if isinstance(kind, type) and {mixin, unittest.TestCase} <= set(kind.__mro__):
                yield from (("executor", test) for test in tests_of(kind))


def derive(*bases):
    """A new process finds a test's class by its name, so this module makes it again there."""
    name = "With" + bases[0].__name__.lstrip("_")
    globals()[name] = type(name, bases, {"__module__": "support.cpython"})
    return globals()[name]


def __getattr__(name):
    if name.startswith("WithTest"):
        list(load("fork"))
    if name not in globals():
        raise AttributeError(name)
    return globals()[name]


def tests_of(kind):
    return unittest.defaultTestLoader.loadTestsFromTestCase(kind)


class Result(unittest.TextTestResult):
    def startTest(self, test):
        faulthandler.dump_traceback_later(SECONDS_FOR_A_TEST, exit=True, file=sys.__stderr__)
        super().startTest(test)

    def stopTest(self, test):
        faulthandler.cancel_dump_traceback_later()
        super().stopTest(test)


def run(method, pattern):
    """Returns whether the tests did as expected."""
    importlib.import_module("test.support").verbose = 0
    multiprocessing.set_start_method(method)
    multiprocessing.set_forkserver_preload(
        ["pinwire.multiprocessing", "test._test_multiprocessing"]
    )
    tests = {test: group for group, test in load(method) if pattern in test.id()}
    result = Result(unittest.runner._WritelnDecorator(sys.stdout), False, 0)
    unittest.TestSuite(list(tests)).run(result)
    failed = {getattr(test, "test_case", test): text for test, text in result.failures}
    failed |= {getattr(test, "test_case", test): text for test, text in result.errors}
    skipped = {test for test, _ in result.skipped}
    counts = {group: Counter() for group in tests.values()}
    for test, group in tests.items():
        counts[group][
            "failed" if test in failed else "skipped" if test in skipped else "passed"
        ] += 1
    is_right = True
    for test, text in failed.items():
        name = test.id().rpartition(".")[2]
        is_right &= name in EXPECTED_FAILURES
        print(f"{method}: {name}: {EXPECTED_FAILURES.get(name) or f'FAILED{chr(10)}{text}'}")
    for group, count in counts.items():
        print(f"{method}: {group}: {', '.join(f'{n} {what}' for what, n in count.items())}")
    total = sum(counts.values(), Counter())
    print(f"{method}: {total['passed']} of {total['passed'] + total['failed']} passed", flush=True)
    return is_right and total["passed"] > 0 and (pattern or total["passed"] >= 9 * total["failed"])


@click.command()
@click.option("--method", "methods", multiple=True, type=click.Choice(METHODS), default=METHODS)
@click.option("-k", "pattern", default="", help="Only the tests whose names have this in them.")
def main(methods, pattern):
    if len(methods) == 1:
        sys.exit(not run(methods[0], pattern))
    command = [sys.executable, "-m", "support.cpython", "-k", pattern, "--method"]
    sys.exit(max(bool(subprocess.call([*command, method])) for method in methods))


if __name__ == "__main__":
    importlib.import_module("support.cpython").main()
