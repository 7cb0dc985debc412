"""Every test is checked for leaked descriptors, mappings and threads."""

import gc
import mmap
import os
import signal
import threading
from collections import Counter
from contextlib import ExitStack

import hypothesis
import pytest
from support import leaks, missing_calls
from support.peers import Wire, eventually, unique_address

import pinwire
from pinwire._memory.host import allocation
from pinwire._memory.rcache.cache import RegistrationCache

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
missing_calls.fill_in()

for variable in [name for name in os.environ if name.startswith("PINWIRE_")]:
    del os.environ[variable]
# Each new interpreter would start threads for NumPy, which spin for a while.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

_last_holdings = []  # what the last test left, which is what the next one finds


def pytest_configure(config):
    config.addinivalue_line("markers", "unsanitized(reason): left out of make stress-sanitize")
    if config.getoption("--verbs"):
        config.pluginmanager.import_plugin("support.on_verbs")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it


def pytest_addoption(parser):
    parser.addoption("--all-fabrics", action="store_true", help="run libfabric's slower variants")
    parser.addoption("--verbs", action="store_true", help="run what can run on verbs, and no more")
    parser.addoption("--without-torch", action="store_true", help="skip what needs PyTorch")


def skip_if_torch_was_missed(report, node):
    """Many tests import PyTorch in a child, or in a program that they run."""
    if not (report.failed and node.config.getoption("--without-torch")):
        return report
    if "No module named 'torch'" in report.longreprtext + report.capstderr:
        report.outcome, report.longrepr = "skipped", (str(node.path), 0, "it needs PyTorch")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return skip_if_torch_was_missed((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return skip_if_torch_was_missed((yield), item)


def pytest_fixture_setup(fixturedef):
    """A fixture that outlives a test may take or give back something between two tests."""
    if fixturedef.scope != "function":
        _last_holdings.clear()


def pytest_fixture_post_finalizer(fixturedef):
    pytest_fixture_setup(fixturedef)


def holdings():
    from pinwire._api import wait

    wait.idle.clear()  # a bounded pool of epoll descriptors
    allocation.trim()  # only what the heap's timer would give back, which has a test of its own
    threads = Counter(thread.name for thread in threading.enumerate()) | leaks.native_threads()
    for name in leaks.LIBRARY_THREADS:
        threads[name] = max(threads[name], 1)
    # The library's threads hold one each, but that of the handlers only while it sleeps.
    descriptors = leaks.descriptors() | Counter({"anon_inode:[eventpoll]": 3})
    return descriptors + leaks.mappings() + threads


@pytest.fixture(scope="session", autouse=True)
def library_started():
    """Has pinwire take what it keeps for the life of a process."""
    with (
        pinwire.listen(unique_address()) as listener,
        pinwire.connect(listener.address) as client,
        listener.accept() as server,
    ):
        server.on("echo", lambda value: value)
        client.call("echo")
    with RegistrationCache(id, id) as cache, mmap.mmap(-1, 1, flags=mmap.MAP_PRIVATE) as memory:
        cache.acquire(memory).release()
    gc.collect()
    gc.freeze()  # or each collection would look at all that the test runner has loaded


@pytest.fixture(autouse=True)
def no_leaks(library_started):
    before = _last_holdings.pop() if _last_holdings else holdings()
    yield
    after = holdings()
    if after - before:
        gc.collect()
        eventually(lambda: not holdings() - before, 3)
        left = holdings() - before
        assert not left, f"the test left these behind: {dict(left)}"
    else:
        _last_holdings.append(after)


@pytest.fixture
def cleanup(no_leaks):
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def wire(cleanup):
    """Default options. The conformance suite overrides this with every setting."""
    return Wire(cleanup)
