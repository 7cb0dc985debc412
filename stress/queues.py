"""Kills and stops the producers and consumers of a queue, and the workers of a pool, at random."""

import argparse
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures.process import BrokenProcessPool

import numpy as np
from support.peers import eventually, stop_process
from support.queue_users import resident
from support.stage import MIB, shared

import pinwire
import pinwire.multiprocessing as mp
from stress import caps

PATIENCE = 20
SEATS = 3  # of producers, and of consumers
EVENTS_IN_A_ROUND = 25
MAX_ITEMS = 1 << 17  # for each producer
MAX_BACKLOG = 200
LENGTHS = (1,) * 12 + (40, 300, 3000, 10_000, 70_000)  # of an item's array


class BrokenPromise(Exception):
    pass


def expect(holds, fault):
    if not holds:
        raise BrokenPromise(fault)


class Round:
    """One queue. Each process that ever takes a seat has a row of its own in the shared tables."""

    def __init__(self, dice, tally):
        self.dice, self.tally = dice, tally
        self.queue, self.lends = mp.JoinableQueue(dice.choice([0, 1, 8])), dice.random() < 0.25
        rows = 2 * SEATS + EVENTS_IN_A_ROUND
        self.finished = shared(rows, np.int64)  # how many puts or gets have returned
        self.received = shared(rows * MAX_ITEMS).reshape(rows, -1)
        self.is_over = shared(1)
        self.roles, self.killed, self.seated = [], Counter(), {}
        for role in [self.produce, self.consume] * SEATS:
            self.seat(role)

    def seat(self, role):
        row = len(self.roles)
        self.roles.append(role.__name__)
        self.seated[row] = caps.fork(lambda _, seed: role(row, seed), self.dice.random())[0]

    def produce(self, row, seed):
        dice = random.Random(seed)
        for number in range(MAX_ITEMS):
            while self.queue.qsize() > MAX_BACKLOG:
                time.sleep(0.001)
            if self.is_over[0]:
                return
            lends = self.lends and dice.random() < 0.5
            array = (pinwire.empty if lends else np.empty)(dice.choice(LENGTHS), "i8")
            array[:] = row * MAX_ITEMS + number
            extra = {number} if dice.random() < 0.2 else None  # a set needs pickle
            self.queue.put((row, number, array, extra), copy=not lends)
            self.finished[row] = number + 1
        while not self.is_over[0]:
            time.sleep(0.01)

    def consume(self, row, seed):
        dice, latest, kept = random.Random(seed), {}, [None] * 4
        for item in iter(self.queue.get, None):
            producer, number, _, extra = item
            self.received[producer, number] += 1
            self.finished[row] += 1
            expect(number > latest.get(producer, -1), "items came out of order")
            expect(extra in (None, {number}), "a torn item")
            latest[producer], place = number, dice.randrange(len(kept))
            for producer, number, array, _ in filter(None, [item, kept[place]]):
                expect((array == producer * MAX_ITEMS + number).all(), "a torn or changed array")
            kept[place] = item
            self.queue.task_done()

    def await_progress(self, when):
        rows = [row for row, role in enumerate(self.roles) if role == "consume"]
        goal = self.finished[rows].sum() + self.dice.randint(10, 30)
        has_gone_on = eventually(lambda: self.finished[rows].sum() >= goal, PATIENCE)
        expect(all(one.is_alive() for one in self.seated.values()), "a process failed")
        expect(has_gone_on, f"the queue hung {when}")

    def disturb(self):
        time.sleep(self.dice.expovariate(1000))
        row = self.dice.choice(list(self.seated))
        process, role = self.seated[row], self.roles[row]
        if self.dice.random() < 0.4:
            stop_process(process.pid, 5)
            if not self.lends:  # otherwise it may hold the lock on the descriptors
                self.await_progress("while a process was stopped")
            os.kill(process.pid, signal.SIGCONT)
            self.tally[f"stops of a {role}r"] += 1
        else:
            process.kill()
            self.seated.pop(row).join()
            expect(process.exitcode == -signal.SIGKILL, "a process failed")
            self.killed[role] += 1
            self.tally[f"kills of a {role}r"] += 1
            self.seat(getattr(self, role))
        self.await_progress("afterwards")

    def end(self):
        self.is_over[0] = True
        for role in "produce", "consume":
            if role == "consume":
                self.queue.join(PATIENCE)
                joined_at = self.finished.copy()
                for _ in range(SEATS):
                    self.queue.put(None, timeout=PATIENCE)
            for process in [one for row, one in self.seated.items() if self.roles[row] == role]:
                process.join(PATIENCE)
                expect(process.exitcode == 0, f"a {role}r failed or hung at the end")
        expect((self.finished == joined_at).all(), "join returned too soon")
        lost = 0
        for row in [row for row, role in enumerate(self.roles) if role == "produce"]:
            received, put = self.received[row], self.finished[row]
            expect(received.max() <= 1, "an item came twice")
            expect(not received[put + 1 :].any(), "an item came that was never put")
            lost += put - int(received[:put].sum())
            self.tally["items"] += put
        expect(lost <= self.killed["consume"], f"{lost} items were lost to {self.killed}")
        expect(self.queue.empty() and not self.queue.qsize(), "the count is wrong")
        expect(resident(self.queue) < 64 * MIB, "the drained queue keeps its memory")
        self.tally["items lost with a consumer"] += lost
        self.queue = None


def double(array):
    return 2 * array


def kill_workers(dice, tally):
    """Each task ends in its result or in an error that names a worker that was killed."""
    with mp.Pool(SEATS, caps.die_with_parent) as pool:
        killed, tasks = [], []
        for _ in range(EVENTS_IN_A_ROUND):
            for number in range(len(tasks), len(tasks) + 60):
                tasks.append(pool.apply_async(double, [np.full(dice.choice(LENGTHS[:-1]), number)]))
            time.sleep(dice.expovariate(500))
            if workers := [one for one in list(pool._pool) if one.pid not in killed]:
                victim = dice.choice(workers)
                victim.kill()
                killed.append(victim.pid)
        blamed = []
        for number, task in enumerate(tasks):
            try:
                expect((task.get(PATIENCE) == 2 * number).all(), "a wrong result")
            except BrokenProcessPool as error:
                blamed += [pid for pid in killed if f"pid {pid} " in str(error)] or [None]
        expect(None not in blamed, "an error names no worker that was killed")
        expect(len(set(blamed)) == len(blamed), "one death failed two tasks")
        pool.close()
        pool.join()
    tally.update({"kills of a worker": len(killed), "tasks failed by a kill": len(blamed)})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=2000, help="and a quarter more for a pool")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    caps.cap(60 + arguments.events)
    dice, tally = random.Random(arguments.seed), Counter()
    for number in range(-(-arguments.events // EVENTS_IN_A_ROUND)):
        played = Round(dice, tally)
        for _ in range(EVENTS_IN_A_ROUND):
            played.disturb()
        played.end()
        if number % 4 == 0:
            kill_workers(dice, tally)
    for name, count in sorted(tally.items()):
        print(f"{count:10,} {name}")


if __name__ == "__main__":
    main()
