"""Kills and stops the ranks of busy groups at random. The others must shrink, and stay right."""

import argparse
import os
import random
import signal
import time
from collections import Counter
from pathlib import Path

import numpy as np

import pinwire
from stress import caps

TIMEOUT = 1.0  # of the group, in seconds
HANG = 20.0
RANKS = 6


def take_step(group, step):
    """One collective, which the step's number chooses alike on every rank."""
    rng, size, rank = random.Random(step), group.size, group.rank
    count, root = rng.choice([1, 700, 3_000, 35_000]), rng.randrange(size)
    make = pinwire.empty if rng.random() < 0.3 else np.empty
    ramp, ranks = np.arange(count) + step, np.arange(size)[:, None]
    own, rows = make(count, "i8"), make((size, count), "i8")
    own[:], rows[:] = ramp + rank, ramp + 100 * ranks + rank
    total = size * ramp + ranks.sum()
    name, arguments, keywords, wanted = rng.choice(
        [
            ("allreduce", [own], {}, total),
            ("allreduce", [own], {}, total),
            ("reduce_scatter", [rows, own], {}, total + 100 * rank * size),
            ("broadcast_into", [own], {"root": root}, ramp + root),
            ("allgather_into", [own, rows], {}, ramp + ranks),
            ("alltoall_into", [rows, np.empty_like(rows)], {}, ramp + 100 * rank + ranks),
            ("allgather", [own], {}, ramp + ranks),
        ]
    )
    if rng.random() < 0.3:
        result = getattr(group, f"i{name}")(*arguments, **keywords).wait()
    else:
        result = getattr(group, name)(*arguments, **keywords)
    assert np.array_equal(result, wanted), f"{name} gave wrong values at step {step}"


def work(pipe, address, first_rank, options):
    """Answers each question with its members, once it has taken another few steps."""
    group, step, members = pinwire.group(address, first_rank, RANKS, **options), 0, None
    try:
        while True:
            try:
                if members is None:
                    members, steps = zip(*group.allgather((first_rank, step)), strict=True)
                    step = max(steps) + 1
                    assert list(members) == sorted(members)
                    assert len(set(group.allgather(members))) == 1
                take_step(group, step)
                step += 1
                if step % 3 == 0 and pipe.poll():
                    pipe.recv()
                    pipe.send(members)
            except (pinwire.PeerLostError, pinwire.PeerClosedError, pinwire.GroupTimeoutError):
                members = None
                while True:
                    try:
                        smaller = group.shrink()
                        break
                    except pinwire.GroupTimeoutError:
                        pass  # half of the ranks are stopped
                group.close()
                group = smaller
    except pinwire.ClosedError:
        pipe.send("dropped")
        time.sleep(HANG)


class Job:
    def __init__(self, rng, tally):
        self.rng, self.tally = rng, tally
        options = rng.choice([{}, {}, {"cma": "off"}, {"transport": "socket"}]) | {
            "timeout": TIMEOUT
        }
        address = f"shm://stress-{os.urandom(8).hex()}"
        self.ranks = {rank: caps.fork(work, address, rank, options) for rank in range(RANKS)}

    def settle(self):
        """Waits until every living rank has either been dropped, or works with all the others."""
        end = time.monotonic() + HANG
        while True:
            for _, pipe in self.ranks.values():
                pipe.send("members?")
            answers = {rank: self.hear(rank, end) for rank in self.ranks}
            for rank in [rank for rank in answers if answers[rank] == "dropped"]:
                self.tally["ranks dropped"] += 1
                self.kill(rank)
            if set(answers.values()) == {tuple(self.ranks)}:
                return

    def hear(self, rank, end):
        pipe = self.ranks[rank][1]
        assert pipe.poll(max(end - time.monotonic(), 0)), f"rank {rank} hangs"
        return pipe.recv()

    def kill(self, rank):
        process, pipe = self.ranks.pop(rank)
        process.kill()
        process.join()
        process.close()
        pipe.close()

    def disturb(self):
        time.sleep(self.rng.random() * 0.01)
        rank, chance = self.rng.choice(list(self.ranks)), self.rng.random()
        if chance < 0.5:
            self.kill(rank)
            self.tally["kills"] += 1
            return
        is_long = chance > 0.99
        os.kill(self.ranks[rank][0].pid, signal.SIGSTOP)
        time.sleep(4.5 * TIMEOUT if is_long else self.rng.random() * 0.02)
        os.kill(self.ranks[rank][0].pid, signal.SIGCONT)
        self.tally["long stops" if is_long else "stops"] += 1

    def play(self):
        try:
            self.settle()
            while len(self.ranks) > 1:
                # A second event often falls within the shrink that the first has caused.
                for _ in range(self.rng.choice([1, 1, 2]) if len(self.ranks) > 2 else 1):
                    self.disturb()
                    self.tally["events"] += 1
                start = time.monotonic()
                self.settle()
                self.tally["recoveries of over the timeout"] += time.monotonic() - start > TIMEOUT
        finally:
            for rank in list(self.ranks):
                self.kill(rank)


def leftovers():
    sockets = Path("/proc/net/unix").read_text().splitlines()
    names = {line.split()[-1] for line in sockets if "@pinwire/rank-" in line}
    return names | set(os.listdir("/dev/shm"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=2_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--shared-machine", action="store_true", help="do not look for leftovers")
    arguments = parser.parse_args()
    caps.cap(120 + arguments.events // 2)
    assert pinwire.group
    tally, rng, before = Counter(), random.Random(arguments.seed), leftovers()
    while tally["events"] < arguments.events:
        Job(rng, tally).play()
    for what, number in sorted(tally.items()):
        print(f"{number:>9,} {what}")
    assert arguments.shared_machine or not leftovers() - before, leftovers() - before


if __name__ == "__main__":
    main()
