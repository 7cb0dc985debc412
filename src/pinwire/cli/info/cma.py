"""Tries cross-memory attach between real processes, and finds out what stops it."""

import ctypes
import errno
import os
import signal
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import pinwire
from pinwire._options import VARIABLES
from pinwire.cli import host
from pinwire.cli.children import Child, ChildError, in_child
from pinwire.cli.info.finding import Finding
from pinwire.cli.info.transfers import LARGE, TIMEOUT, sample, verify

# The first process of each pair makes the call. The ptrace policy differs by direction.
RELATIONS = ("parent to child", "child to parent", "sibling to sibling")
# Before it writes, pinwire reads a few bytes to verify the peer's identity.
_CALLS = {"get": ["process_vm_readv"], "put": ["process_vm_readv", "process_vm_writev"]}
_SECCOMP_FILTER = 2
_OPTIONAL = "Nothing is needed: large messages are streamed instead. For CMA, "
_ALLOW = (
    "allow process_vm_readv and process_vm_writev in the seccomp profile "
    "(Docker: --cap-add SYS_PTRACE)."
)
_YAMA = {
    1: ("a process may reach only its descendants", "run sysctl kernel.yama.ptrace_scope=0."),
    2: ("only CAP_SYS_PTRACE may attach", "run sysctl kernel.yama.ptrace_scope=0."),
    3: ("no process may attach", "set kernel.yama.ptrace_scope=0 at boot, and reboot."),
}
Role = Callable[[pinwire.Connection], str]


class Obstacle(NamedTuple):
    cause: str
    why: str
    advice: str


def check(way: str) -> Finding:
    problems = {relation: _problem(way, relation) for relation in RELATIONS}
    works = {relation: not problem for relation, problem in problems.items()}
    facts = {"works": {name.replace(" ", "_"): works[name] for name in works}, "cause": None}
    summary = ", ".join(f"{name}: {'yes' if works[name] else 'no'}" for name in works)
    if all(works.values()):
        return Finding("between parent and child, both ways, and between siblings", facts)
    problem = next(problem for problem in problems.values() if problem)
    obstacle = _call_obstacle(way)
    if obstacle is None:
        if isinstance(problem, ChildError):  # a refusal would only have made the message stream
            return Finding("the trial message did not arrive", facts).failed(
                str(problem), "Mend the failures above. If there are none, set PINWIRE_CMA=off."
            )
        obstacle = refused_peer(problem, host.number(host.PROC / "sys/kernel/yama/ptrace_scope"))
    finding = Finding(summary, {**facts, "cause": obstacle.cause})
    return finding.limited(obstacle.why, obstacle.advice)


def _problem(way: str, relation: str) -> str | ChildError:
    """Returns why a trial message did not use that CMA method, or an empty string if it did."""
    try:
        return str(in_child(_transfer, way, relation))
    except ChildError as error:
        return error


def _transfer(way: str, relation: str) -> str:
    for variable in VARIABLES:  # test the machine, and not the user's settings
        os.environ.pop(variable, None)
    near, far = pinwire.pair(cma=way)
    caller, other = (_receive, _send) if way == "get" else (_send, _receive)
    near_role, far_role = (other, caller) if relation == "child to parent" else (caller, other)
    with Child(_play, far_role, far, near) as first:
        far.close()
        if relation != "sibling to sibling":
            return _verdict(way, near_role(near), first.result())
        with Child(near_role, near) as second:
            near.close()
            return _verdict(way, second.result(), first.result())


def _play(role: Role, own: pinwire.Connection, other: pinwire.Connection) -> str:
    other.close()
    return role(own)


def _send(conn: pinwire.Connection) -> str:
    conn.send(sample(LARGE), timeout=TIMEOUT)
    conn.send("sent", timeout=TIMEOUT)
    return "; ".join(conn.stats()["fallbacks"])


def _receive(conn: pinwire.Connection) -> str:
    array = np.zeros(LARGE, np.uint8)
    path = conn.recv_into(array, timeout=TIMEOUT).path
    conn.recv(timeout=TIMEOUT)
    verify(array)
    return "; ".join(conn.stats()["fallbacks"]) or path


def _verdict(way: str, *reports: str) -> str:
    """Returns an empty string if the method was used, and otherwise the fullest report.

    Each report is the path taken, the reason for a fallback, or empty.
    """
    return "" if f"cma-{way}" in reports else max(reports, key=len)


def _call_obstacle(way: str) -> Obstacle | None:
    # No ptrace policy stops a process from accessing itself, so a failure means the call is
    # blocked.
    for call in _CALLS[way]:
        try:
            code = in_child(_call_on_self, call)
        except ChildError as error:
            if error.killed_by != signal.SIGSYS:
                raise
            why = f"A seccomp filter kills a process that calls {call}."
            return Obstacle("seccomp", why, f"Set PINWIRE_CMA=off, or {_ALLOW}")
        if code:
            filtered = host.number(host.PROC / "self/status", "Seccomp") == _SECCOMP_FILTER
            return _refused_call(call, code, filtered)
    return None


def _refused_call(call: str, code: int, filtered: bool) -> Obstacle:
    if code != errno.ENOSYS:
        why = f"A seccomp filter or a sandbox denies {call}: {os.strerror(code)}."
        return Obstacle("seccomp", why, _OPTIONAL + _ALLOW)
    why = f"{call} is absent from this kernel or sandbox"
    advice = _OPTIONAL + "use a kernel built with CONFIG_CROSS_MEMORY_ATTACH"
    if filtered:
        return Obstacle(
            "absent", f"{why}, or the seccomp filter hides it.", f"{advice}, and {_ALLOW}"
        )
    return Obstacle("absent", f"{why}.", f"{advice}.")


def refused_peer(problem: str, ptrace_scope: int | None) -> Obstacle:
    """Explains a call that works on its own process but not on another."""
    if ptrace_scope in _YAMA and "not permitted" in problem:
        rule, remedy = _YAMA[ptrace_scope]
        return Obstacle(
            "yama",
            f"Yama's ptrace_scope is {ptrace_scope}: {rule}.",
            f"{_OPTIONAL}{remedy} That lets a user's processes read each other's memory.",
        )
    return Obstacle(
        "other",
        f"The calls work within one process, but between two: {problem}.",
        _OPTIONAL + "let the processes trace each other: check SELinux or AppArmor, that they are "
        "dumpable, and that /proc is mounted for their PID namespace.",
    )


def _call_on_self(call: str) -> int:
    """Returns the errno, or 0."""
    memory = ctypes.create_string_buffer(2)
    local, remote = ((ctypes.c_size_t * 2)(ctypes.addressof(memory) + at, 1) for at in (0, 1))
    one, no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    function = getattr(ctypes.CDLL(None, use_errno=True), call)
    return ctypes.get_errno() if function(os.getpid(), local, one, remote, one, no_flags) < 0 else 0
