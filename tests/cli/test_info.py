import ctypes
import errno
import os
import resource
import signal
import sys

import pytest
from support.doubles import SONAMES, Double
from support.seccomp import deny

from pinwire._memory.device import backends
from pinwire._memory.rcache import monitor
from pinwire._options import FIELDS
from pinwire.cli import host
from pinwire.cli.info import checks, cma, encryption, resources, software
from pinwire.errors import UnavailableError

CMA_CALLS = ("process_vm_readv", "process_vm_writev")
PR_SET_DUMPABLE, PR_SET_THP_DISABLE = 4, 41
SECCOMP_RET_KILL_PROCESS = 0x80000000


def prctl(option, value):
    assert ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))) == 0


@pytest.fixture
def only(monkeypatch):
    def keep(*keys):
        monkeypatch.setattr(checks, "CHECKS", [c for c in checks.CHECKS if c.key in keys])

    return keep


def test_what_is_needed_works_whatever_the_options_say_of_cma(cli):
    outcome = cli("info", "--json", PINWIRE_CMA="off", PINWIRE_FAULTS="cma_err=1:1")
    assert (outcome.status, outcome.err) == (0, "")
    report = outcome.json
    assert list(report) == [check.key for check in checks.CHECKS]
    assert report["shared_memory"]["state"] == "ok"
    assert report["round_trip"]["facts"]["paths"] == {"small": "inline", "large": "stream"}
    assert report["cores"]["facts"]["allowed"] == sorted(os.sched_getaffinity(0))
    assert list(report["options"]["facts"]) == list(FIELDS)
    assert report["options"]["facts"]["cma"] == {"value": "off", "source": "PINWIRE_CMA"}
    assert "unknown" not in {finding["state"] for finding in report.values()}
    for way in "cma_get", "cma_put":
        assert report[way]["facts"]["cause"] != "other"


def test_a_locked_down_process_gets_a_cause_and_advice_for_each_thing(cli):
    def lock_down():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        resource.setrlimit(resource.RLIMIT_NOFILE, (300, 400))
        prctl(PR_SET_THP_DISABLE, 1)
        deny(errno.EPERM, *CMA_CALLS, "mlock", "mlock2", "prctl")

    outcome = cli("info", "--json", prepare=lock_down)
    assert (outcome.status, outcome.err) == (0, "")
    report = outcome.json
    assert report["round_trip"]["state"] == "ok"
    for key in "cma_get", "cma_put", "cores", "descriptors", "huge_pages", "lockable_memory":
        assert report[key]["state"] == "limited"
        assert report[key]["why"] and report[key]["advice"]
    for way in "cma_get", "cma_put":
        assert report[way]["facts"]["cause"] == "seccomp"
        assert not any(report[way]["facts"]["works"].values())
    assert report["descriptors"]["facts"] == {"limit": 300, "hard_limit": 400}


def test_an_absent_call_is_told_from_a_denied_one_and_put_from_get(cli, only):
    only("cma_get", "cma_put")
    report = cli("info", "--json", prepare=lambda: deny(errno.ENOSYS, "process_vm_writev")).json
    assert report["cma_put"]["facts"]["cause"] == "absent"
    assert "process_vm_writev is absent" in report["cma_put"]["why"]
    assert "process_vm_writev" not in report["cma_get"]["why"]


def test_a_filter_that_kills_the_caller_is_survived(cli, only, monkeypatch):
    only("cma_get")
    monkeypatch.setattr("support.seccomp._ERRNO", SECCOMP_RET_KILL_PROCESS)
    finding = cli("info", "--json", prepare=lambda: deny(0, *CMA_CALLS)).json["cma_get"]
    assert finding["facts"]["cause"] == "seccomp"
    assert "PINWIRE_CMA=off" in finding["advice"]


def test_a_refusal_between_processes_is_not_blamed_on_seccomp(cli, only):
    def hide_memory():
        header, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(header, no_capabilities) == 0
        prctl(PR_SET_DUMPABLE, 0)

    only("cma_get")
    finding = cli("info", "--json", prepare=hide_memory).json["cma_get"]
    assert not any(finding["facts"]["works"].values())
    has_yama = host.number(host.PROC / "sys/kernel/yama/ptrace_scope")
    assert finding["facts"]["cause"] == ("yama" if has_yama else "other")


@pytest.mark.parametrize(
    ("scope", "words"),
    [(1, "only its descendants"), (2, "CAP_SYS_PTRACE"), (3, "reboot"), (0, "SELinux")],
)
def test_each_yama_scope_has_its_own_advice(scope, words):
    obstacle = cma.refused_peer("CMA is not permitted", scope)
    assert obstacle.cause == ("yama" if scope else "other")
    assert words in obstacle.why + obstacle.advice


def test_without_shared_memory_the_status_is_1_and_the_table_says_why(cli):
    outcome = cli("info", prepare=lambda: deny(errno.EPERM, "memfd_create"))
    assert (outcome.status, outcome.err) == (1, "")
    lines = [" ".join(line.split()) for line in outcome.out.splitlines()]
    assert lines[1].startswith("Shared memory failed")
    assert "Why: PermissionError" in lines[2]
    assert "To do: Allow memfd_create" in lines[3]
    assert "CMA get failed the trial message did not arrive" in lines
    assert any(line.startswith("Options ok") for line in lines)


def test_a_check_that_raises_does_not_stop_the_rest(cli, only, monkeypatch):
    only("memory", "options")
    monkeypatch.setattr(resources, "headroom", lambda: None)
    report = cli("info", "--json").json
    assert (report["memory"]["state"], report["options"]["state"]) == ("unknown", "ok")
    assert "/proc/meminfo" in report["memory"]["why"]


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_the_authkey_is_never_shown(cli, only, form):
    only("round_trip", "options")
    outcome = cli("info", *form, PINWIRE_AUTHKEY="sesame")
    assert outcome.status == 0
    assert "(hidden)" in outcome.out
    assert "sesame" not in outcome.out + outcome.err


def test_values_are_printed_as_text(cli, only):
    only("options")
    outcome = cli("info", encoding="ascii", PINWIRE_PROVIDER="[/red]:smile:é")
    assert r"provider = [/red]:smile:\xe9  (from PINWIRE_PROVIDER)" in outcome.out


def test_a_framework_is_found_under_another_distribution_name(monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    (tmp_path / "cupy.py").write_text("raise AssertionError('imported')")
    record = tmp_path / "cupy_cuda12x-13.1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: cupy-cuda12x\nVersion: 13.1\n")
    (record / "top_level.txt").write_text("cupy\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert software.frameworks().facts["cupy"] == "13.1"


def test_the_monitor_is_reported_as_a_domain_finds_it(cli, only):
    only("memory_monitor")
    finding, works = cli("info", "--json").json["memory_monitor"], monitor.obstacle() is None
    assert (finding["state"] == "ok", finding["facts"]) == (works, {"works": works})


@pytest.mark.parametrize(
    ("code", "why", "advice"),
    [
        (errno.EPERM, "Operation not permitted", "seccomp profile"),
        (errno.ENOSYS, "not implemented", "CONFIG_USERFAULTFD"),
        (0, "kills a process", "PINWIRE_CACHE=no"),
    ],
)
def test_a_denied_monitor_gets_its_cause_and_advice(cli, only, monkeypatch, code, why, advice):
    only("memory_monitor")
    if not code:
        monkeypatch.setattr("support.seccomp._ERRNO", SECCOMP_RET_KILL_PROCESS)
    outcome = cli("info", "--json", prepare=lambda: deny(code, "userfaultfd"))
    finding = outcome.json["memory_monitor"]
    assert (outcome.status, finding["state"], finding["facts"]) == (0, "limited", {"works": False})
    assert why in finding["why"] and advice in finding["advice"]


@pytest.mark.parametrize("kind", SONAMES)
def test_an_accelerator_is_counted_or_absent_without_failing(cli, only, kind):
    only(kind)
    finding = cli("info", "--json", prepare=lambda: Double(kind, devices=3)).json[kind]
    assert (finding["state"], finding["facts"]["count"]) == ("ok", 3)
    assert finding["summary"].startswith(f"version {finding['facts']['version']}, 3 ")
    outcome = cli("info", "--json", prepare=lambda: Double(kind, devices=0))
    finding = outcome.json[kind]
    assert (outcome.status, finding["state"], finding["facts"]["count"]) == (0, "absent", 0)
    assert finding["why"] and "VISIBLE" in finding["advice"]


@pytest.mark.parametrize("lacks_driver", [False, True])
def test_gdrcopy_is_present_or_absent_without_failing(cli, only, lacks_driver):
    only("gdrcopy")
    outcome = cli("info", "--json", prepare=lambda: Double("gdrcopy", no_gdrdrv=lacks_driver))
    finding = outcome.json["gdrcopy"]
    assert (outcome.status, finding["facts"]) == (0, {"version": "2.6"})
    assert finding["state"] == ("absent" if lacks_driver else "ok")


def test_encryption_is_tried(cli, only):
    only("encryption")
    finding = cli("info", "--json", PINWIRE_TRANSPORT="shm").json["encryption"]
    assert (finding["state"], finding["facts"]["version"]) == ("ok", "TLSv1.3")


@pytest.mark.parametrize(("asked", "status", "state"), [("no", 0, "absent"), ("yes", 1, "failed")])
def test_a_missing_openssl_fails_only_where_it_is_wanted(
    cli, only, monkeypatch, asked, status, state
):
    def refuse():
        raise UnavailableError("no such file")

    only("encryption")
    monkeypatch.setattr(encryption, "load_openssl", refuse)
    outcome = cli("info", "--json", PINWIRE_ENCRYPT=asked)
    finding = outcome.json["encryption"]
    assert (outcome.status, finding["state"], finding["why"]) == (status, state, "no such file")


def test_a_missing_symbol_is_named_in_the_table(cli, only):
    only("neuron")
    outcome = cli("info", prepare=lambda: Double("neuron", "neuron-incomplete"))
    lines = [" ".join(line.split()) for line in outcome.out.splitlines()]
    assert lines[0] == "Neuron absent not available"
    assert lines[1] == f"Why: {SONAMES['neuron']} lacks the symbol nrt_tensor_copy"


def test_neuron_is_not_initialised(cli, only, monkeypatch):
    def load_and_look(kind, load=backends.runtime_for):
        double = Double(kind)
        runtime = load(kind)
        assert not double.count("nrt_init")
        return runtime

    only("neuron")
    monkeypatch.setattr(backends, "runtime_for", load_and_look)
    assert cli("info", "--json").json["neuron"]["summary"] == "version 2.30.1.0, 2 cores"


def test_a_driver_that_prints_and_dies_spoils_nothing(cli, only, monkeypatch, capfd):
    def crash(kind):
        os.write(1, b"driver noise")
        os.kill(os.getpid(), signal.SIGKILL)

    only("cuda", "options")
    monkeypatch.setattr(backends, "runtime_for", crash)
    outcome = cli("info", "--json")
    assert (outcome.status, outcome.json["cuda"]["state"]) == (0, "limited")
    assert "died of signal 9" in outcome.json["cuda"]["why"]
    assert "noise" not in capfd.readouterr().out


def test_cores_are_listed_in_spans():
    assert resources.spans([0, 1, 2, 5, 7, 8]) == "0-2,5,7-8"
