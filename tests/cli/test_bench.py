import errno
import os
import pty
import select
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from support import sanitizer
from support.doubles import Double
from support.peers import PATIENCE, eventually
from support.seccomp import deny

from pinwire.cli.bench import contenders, measure, plot
from pinwire.cli.bench.results import Results, Row

QUICK = ("bench", "--seconds", "0.05")


def test_json_has_each_size_once_in_order_with_its_path(cli):
    sizes = ("--sizes", "1.5 MB, 8,64k", "--sizes", "64KiB")
    outcome = cli("bench", "--json", "--seconds", "0.3s", *sizes, PINWIRE_CMA="off")
    assert (outcome.status, outcome.err) == (0, "")
    rows = outcome.json["sizes"]
    paths = [(row["bytes"], row["path"]) for row in rows]
    assert paths == [(8, "inline"), (65536, "eager"), (1_500_000, "stream")]
    for row in rows:
        for figures in row["pinwire"], row["pipe"]:
            assert len(figures["rounds_us"]) == outcome.json["rounds"]
            assert figures["gb_per_s"] * figures["latency_us"] * 1000 == pytest.approx(row["bytes"])


@pytest.mark.parametrize(("encoding", "unit"), [("utf-8", "µs"), ("ascii", "us")])
def test_the_table_names_a_fallback(cli, encoding, unit):
    outcome = cli(
        *QUICK,
        "--sizes=1MiB",
        encoding=encoding,
        prepare=lambda: deny(errno.EPERM, "process_vm_readv"),
        PINWIRE_CMA="get",
    )
    assert (outcome.status, outcome.err) == (0, "")
    (row,) = [line for line in outcome.out.splitlines() if "MiB" in line]
    assert "1 MiB" in row and "stream" in row
    assert unit in outcome.out.split()
    assert "Fell back to streaming: CMA is not permitted" in outcome.out


def test_the_speedup_is_the_median_of_each_rounds_ratio():
    row = Row(2000, {"pinwire": [1e-6, 2e-6, 10e-6], "pipe": [10e-6, 4e-6, 30e-6]})
    assert row.speedup == pytest.approx(3)  # the ratio of the medians is 5
    assert row.microseconds("pinwire") == pytest.approx(2)
    assert row.gigabytes_per_second("pinwire") == pytest.approx(1)


@pytest.mark.parametrize(("turn_takes", "rounds"), [(1, 3), (2, 1), (30, 1)])
def test_contenders_take_turns_until_time_is_up(monkeypatch, turn_takes, rounds):
    turns = []

    class SlowDriver:
        contenders = ("pinwire", "pipe")

        def turn(self, name, nbytes, seconds):
            turns.append(name)
            return contenders.Turn(len(turns), Counter())

    monkeypatch.setattr(measure, "monotonic", lambda: turn_takes * len(turns))
    (row,) = measure.rounds(SlowDriver(), [8], 9, lambda done: None)
    warm_up = turn_takes < 9
    assert turns == (["pinwire", "pipe", "pipe", "pinwire"] * 2)[: 2 * (rounds + warm_up)]
    assert len(row.times["pinwire"]) == len(row.times["pipe"]) == rounds
    assert (1 not in row.times["pinwire"]) == warm_up


class Faulty:
    """The far end of a connection or pipe, which spoils one of its replies."""

    def __init__(self, end, spoil, reply):
        self._end, self._spoil, self._left, self._last = end, spoil, reply, None

    def __getattr__(self, name):
        call = getattr(self._end, name)

        def send(buffer):
            self._left -= 1
            if self._left == 0:
                self._spoil(buffer, self._last)
            self._last = bytes(buffer)
            call(buffer)

        return send if name.startswith("send") else call


def flip(buffer, last):
    buffer[700] ^= 1


def leave_stale(buffer, last):
    buffer[700] = last[700]


@pytest.mark.parametrize(
    ("name", "spoil", "reply", "title"),
    [
        ("Pinwire", flip, 2, "pinwire"),
        ("Pipe", flip, 2, "multiprocessing.Pipe"),
        ("Pinwire", leave_stale, 2, "pinwire"),
    ],
)
def test_one_wrong_byte_fails_the_run(cli, monkeypatch, name, spoil, reply, title):
    kind, serve = getattr(contenders, name), measure.serve

    def serve_badly(far, *args):
        (end,) = vars(far[name.lower()]).values()
        serve({**far, name.lower(): kind(Faulty(end, spoil, reply))}, *args)

    monkeypatch.setattr(measure, "serve", serve_badly)
    if spoil is leave_stale:
        monkeypatch.setattr(measure, "_MAX_TURN", 0)  # each reply has a turn to itself
    line = cli("bench", "--sizes=1k", "--seconds=20").error(1)
    assert f"{title} returned wrong bytes: byte 700 of a 1 KiB message" in line


def test_a_size_that_cannot_fit_is_refused(cli):
    assert "choose smaller --sizes" in cli("bench", "--sizes", "1000 TiB").error(1)


def test_a_missing_transport_is_one_line(cli):
    assert "fabric" in cli(*QUICK, PINWIRE_TRANSPORT="fabric", PINWIRE_PROVIDER="none").error(1)


def test_denied_shared_memory_is_one_line(cli):
    line = cli(*QUICK, prepare=lambda: deny(errno.EPERM, "memfd_create")).error(1)
    assert "not permitted" in line


def test_one_core_is_enough(cli):
    core = max(os.sched_getaffinity(0))
    outcome = cli(*QUICK, "--sizes=8", prepare=lambda: os.sched_setaffinity(0, {core}))
    assert f"both on core {core}" in outcome.out


def test_the_plot_is_written_beside_clean_json(cli, tmp_path):
    outcome = cli(*QUICK, "--sizes=8", "--json", "--plot", tmp_path / "a b.PNG")
    assert outcome.json["sizes"][0]["bytes"] == 8
    assert (tmp_path / "a b.PNG").read_bytes().startswith(b"\x89PNG")


def test_the_plot_shows_the_results():
    rows = [Row(nbytes, {"pinwire": [1e-6], "pipe": [4e-6]}) for nbytes in (1000, 8000)]
    latency, bandwidth = plot.draw(Results(rows, None, [])).axes
    assert [(line.get_label(), list(line.get_ydata())) for line in latency.lines] == [
        ("pinwire", [1, 1]),
        ("multiprocessing.Pipe", [4, 4]),
    ]
    assert list(bandwidth.lines[1].get_ydata()) == pytest.approx([0.25, 2])


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


class LongRun:
    """The real command, with a terminal for its stderr, once it is under way."""

    def __init__(self, cleanup):
        self._terminal, far = pty.openpty()
        cleanup.callback(os.close, self._terminal)
        self.process = subprocess.Popen(
            [sys.executable, "-m", "pinwire", "bench", "--sizes=8,1MiB", "--seconds=60"],
            stdout=subprocess.PIPE,
            stderr=far,
            env={"TERM": "xterm", "PYTHONPATH": os.pathsep.join(sys.path), **sanitizer.VARIABLES},
            start_new_session=True,
            # A shell starts background jobs with SIGINT ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        cleanup.enter_context(self.process)
        cleanup.callback(self.process.kill)
        os.close(far)
        self._shown = b""
        while self._shown.count(b"%") < 2:  # the bar is drawn again after the first turn
            assert self._read()
        pid = self.process.pid
        self.child = int(Path(f"/proc/{pid}/task/{pid}/children").read_text())

    def _read(self):
        assert select.select([self._terminal], [], [], PATIENCE)[0]
        with suppress(OSError):  # every writer is gone
            self._shown += os.read(self._terminal, 4096)
            return True
        return False

    def finish(self, status):
        """What the terminal was sent."""
        while self._read():
            pass
        assert self.process.wait(PATIENCE) == status
        assert eventually(lambda: not is_running(self.child))
        assert self.process.stdout.read() == b""
        assert b"Traceback" not in self._shown
        return self._shown.decode()


def test_the_processes_are_pinned_apart_and_ctrl_c_ends_both(cleanup):
    run = LongRun(cleanup)
    (first,), (second,) = map(os.sched_getaffinity, (run.process.pid, run.child))
    assert (first != second) == (len(os.sched_getaffinity(0)) > 1)
    os.killpg(run.process.pid, signal.SIGINT)
    assert run.finish(130).endswith("pinwire: interrupted\r\n")


def test_a_dead_child_is_reported(cleanup):
    run = LongRun(cleanup)
    os.kill(run.child, signal.SIGKILL)
    assert "error: the run did not finish: a child process died of signal 9" in run.finish(1)


def test_even_a_stopped_child_does_not_outlive_a_killed_command(cleanup):
    run = LongRun(cleanup)
    os.kill(run.child, signal.SIGSTOP)
    run.process.kill()
    run.finish(-signal.SIGKILL)


def test_a_device_is_used_on_both_sides(cli):
    arguments = *QUICK, "--json", "--sizes=8,1MiB", "--device=CUDA"
    outcome = cli(*arguments, prepare=lambda: Double("cuda"))
    assert (outcome.status, outcome.err, outcome.json["device"]) == (0, "", "cuda:0")
    assert [row["path"] for row in outcome.json["sizes"]] == ["bounce", "device-ipc"]


def test_a_device_that_is_unknown_or_missing(cli):
    assert "cuda:N" in cli(*QUICK, "--device=abacus").error(2)
    missing = cli(*QUICK, "--sizes=8", "--device=cuda:7", prepare=lambda: Double("cuda"))
    assert "no cuda:7" in missing.error(1)
