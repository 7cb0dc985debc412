"""Reading /proc and /sys, as other kinds of machine lay them out."""

import pytest

from pinwire._linux import cgroups, free_memory
from pinwire.cli import host
from pinwire.cli.info import resources


@pytest.fixture
def lay_out(monkeypatch, tmp_path):
    monkeypatch.setattr(host, "PROC", tmp_path / "proc")
    monkeypatch.setattr(host, "SYS", tmp_path / "sys")
    monkeypatch.setattr(cgroups, "_OWN", tmp_path / "proc/self")
    monkeypatch.setattr(free_memory, "_MEMINFO", tmp_path / "proc/meminfo")

    def write(files):
        for name, contents in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(contents.format(root=tmp_path) + "\n")

    return write


def test_the_tightest_version_2_limit_counts_even_above_our_group(lay_out):
    lay_out(
        {
            "proc/meminfo": "MemTotal: 900 kB\nMemAvailable:     800 kB\nSwapFree: 0 kB",
            "proc/self/cgroup": "0::/pod/app",
            "proc/self/mountinfo": "1 0 0:1 / {root}/cg rw shared:1 - cgroup2 none rw",
            "cg/pod/app/memory.max": "max",
            "cg/pod/app/cpu.max": "max 100000",
            "cg/pod/memory.max": "1000",
            "cg/pod/memory.current": "700",
            "cg/pod/memory.stat": "active_file 7\ninactive_file 50",
            "cg/pod/cpu.max": "150000 100000",
            "cg/memory.max": "5000",
        }
    )
    assert host.cpu_quota() == 1.5
    finding = resources.memory()
    assert finding.facts == {"available": 357}
    assert finding.summary.endswith("left under a cgroup limit of 1000 bytes")
    assert finding.state == resources.cores().state == "limited"


@pytest.mark.parametrize(("limit", "room"), [("1000", 400), ("9223372036854771712", 8192)])
def test_version_1_with_the_group_mounted_as_the_root(lay_out, limit, room):
    lay_out(
        {
            "proc/meminfo": "MemAvailable: 8 kB\nSwapFree: 0 kB",
            "proc/self/cgroup": "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a",
            "proc/self/mountinfo": "1 0 0:1 /docker/a {root}/cg/memory rw - cgroup none rw,memory\n"
            "2 0 0:2 /docker/a {root}/cpu rw - cgroup cgroup rw,cpu,cpuacct",
            "cg/memory/memory.limit_in_bytes": limit,
            "cg/memory/memory.usage_in_bytes": "600",
            "cg/memory/memory.stat": "total_active_file 0\ntotal_inactive_file 0",
            "cpu/cpu.cfs_quota_us": "-1",
            "cpu/cpu.cfs_period_us": "100000",
        }
    )
    assert (resources.memory().facts["available"], host.cpu_quota()) == (room, None)


def test_two_threads_of_one_core_are_the_last_choice(lay_out):
    file = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    lay_out({file.format(cpu): threads for cpu, threads in enumerate(["0-1", "0-1", "2-3"])})
    chosen = [host.two_cores(allowed) for allowed in ({0, 1, 2}, {0, 1}, {2})]
    assert chosen == [(0, 2), (0, 1), (2, 2)]
