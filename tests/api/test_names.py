"""The public names, which every later release has to keep, and how they look to Python's tools."""

import asyncio
import functools
import importlib.metadata
import inspect
import pydoc
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.peers import PATIENCE

import pinwire
from pinwire import aio, errors, memory
from pinwire._options import FIELDS, Keywords

ERRORS = """PinwireError ClosedError PeerClosedError PeerLostError MismatchError LimitError
    AuthError ProtocolError UnavailableError RevokedError RemoteError CancelledError
    AlreadyRegisteredError GroupTimeoutError"""
MODULES = {
    pinwire: f"""listen connect pair wait wait_all start_all empty register aio memory {ERRORS}
        group Group Connection Listener Message Pool Request Status Tensor Window RemoteWindow
        Transfer""",
    aio: "listen connect pair Connection Listener Message",
    memory: "Span DmaBuf RegistrationCache Lease empty_cache from_handle open_domain query",
    errors: ERRORS,
}
CONNECTION = """send recv recv_into isend irecv irecv_into probe poll expose open_window on call
    notify close closed transport stats name peer pending fileno send_init recv_init"""
DOMAIN = "caps allocate copy register unpack_key stats close"
COLLECTIVES = """barrier allreduce reduce reduce_scatter broadcast broadcast_into allgather
    allgather_into gather scatter alltoall alltoall_into"""
CLASSES = {
    pinwire.Group: f"""rank size connection split shrink close stats {COLLECTIVES}
        {" ".join("i" + name for name in COLLECTIVES.split())}""",
    pinwire.Connection: CONNECTION,
    aio.Connection: CONNECTION,
    pinwire.Listener: "address accept close fileno",
    aio.Listener: "address accept close fileno",
    pinwire.Message: "tag nbytes recv recv_into discard",
    aio.Message: "tag nbytes recv recv_into discard",
    pinwire.Request: "wait done cancel status",
    pinwire.Transfer: "run start",
    pinwire.Status: "tag nbytes path value",
    pinwire.Window: "key close",
    pinwire.RemoteWindow: "shape dtype writable read write iread iwrite",
    pinwire.Pool: "get",
    pinwire.Tensor: "shape dtype strides device nbytes address handle numpy",
    memory.Span: "address length",
    memory.DmaBuf: "fd offset length base_address",
    memory.RegistrationCache: "acquire lookup insert invalidate flush entries stats close",
    memory.Lease: "handle address length release",
}


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(one.name, one.kind, one.default) for one in found if one.name != "self"]


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_a_module_has_these_names_and_no_others(module):
    names = set(MODULES[module].split())
    assert set(module.__all__) == names
    assert (
        public(module) - {"errors", "cli", "multiprocessing", "torch", "dask"} == names
    )  # submodules, once they are imported
    assert [name for name in names if not getattr(module, name).__doc__] == []


@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: f"{kind.__module__}.{kind.__name__}")
def test_a_class_has_these_members_and_no_others(kind):
    assert public(kind) == set(CLASSES[kind].split())


@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: f"{kind.__module__}.{kind.__name__}")
def test_every_member_has_a_docstring_and_every_method_a_signature(kind):
    for name in public(kind):
        member = getattr(kind, name)
        text = inspect.getdoc(member) or ""
        assert re.search(r"(?m)^[A-Z`].*\w \w", text), name  # more than Cython's signature
        assert not callable(member) or inspect.signature(member)


def test_the_version_is_that_of_the_distribution():
    assert pinwire.__version__ == importlib.metadata.version("pinwire")


def test_a_type_checker_knows_every_option_and_catches_a_misspelt_one(tmp_path):
    assert list(Keywords.__annotations__) == list(FIELDS)
    calls = "pair(eager_limit='4k', name='a')", "pair(eager_limt=1)", "listen('x', autkey='k')"
    script = "import pinwire\n" + "".join(f"pinwire.{call}\n" for call in calls)
    command = [sys.executable, "-m", "mypy", "--cache-dir", tmp_path, "-c", script]
    said = subprocess.run(command, capture_output=True, text=True, timeout=100).stdout
    assert re.findall(r'<string>:(\d): error: Unexpected keyword argument "(\w+)"', said) == [
        ("3", "eager_limt"),
        ("4", "autkey"),
    ]
    assert "<string>:2" not in said


def test_instances_add_no_members_and_windows_have_these(wire):
    near, far = wire.pair()
    window = near.expose(np.ones(4))
    assert public(window) == {"key", "close"}
    members = {"shape", "dtype", "writable", "read", "write", "iread", "iwrite"}
    for conn in far, aio.Connection(far):
        assert public(conn) == public(type(conn))
        assert public(conn.open_window(window.key)) == members
    assert public(wire.listen()) == public(pinwire.Listener)


def test_a_domain_and_a_region_have_these_members():
    with memory.open_domain(cache="no") as domain, domain.register(np.ones(4)) as region:
        assert public(domain) == set(DOMAIN.split())
        assert public(region) == {"device_address", "pack_key", "export_dmabuf", "close"}


@pytest.mark.parametrize("name", ["Connection", "Listener", "Message"])
def test_asyncio_takes_the_same_arguments(name):
    blocking, awaited = getattr(pinwire, name), getattr(aio, name)
    for member in public(blocking):
        if callable(method := getattr(blocking, member)):
            assert parameters(getattr(awaited, member)) == parameters(method), member


def test_help_shows_each_method_of_a_connection_with_its_arguments_and_text():
    page = pydoc.render_doc(pinwire.Connection, renderer=pydoc.plaintext)
    flags = "copy=True, sync=False, replace=False, writable=False"
    unwrapped = re.sub(r"[\s|]", "", page)  # newer Pythons give each argument a line
    assert f"send(self, /, obj, tag=0, *, {flags}, timeout=None)".replace(" ", "") in unwrapped
    for name in public(pinwire.Connection):
        assert inspect.getdoc(getattr(pinwire.Connection, name)).splitlines()[0] in page


def test_the_methods_of_a_connection_can_be_passed_around(wire):
    near, far = wire.pair()
    with ThreadPoolExecutor(1) as pool:
        receiving = pool.submit(far.recv, tag=7, timeout=PATIENCE)
        functools.partial(near.send, tag=7)(obj="by partial")
        assert receiving.result() == "by partial"
    pinwire.Connection.send(near, "unbound")
    assert asyncio.run(asyncio.to_thread(far.recv)) == "unbound"
    far.on("relay", far.send)
    near.call("relay", "as a handler")
    assert near.recv() == "as a handler"
    wrapper = functools.wraps(near.send)(lambda *_: None)
    assert (wrapper.__name__, parameters(wrapper)) == ("send", parameters(near.send))
