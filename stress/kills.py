"""Kills, stops and interrupts two busy peers at random moments, from set-up to close."""

import argparse
import ctypes
import mmap
import os
import random
import signal
import time
from collections import Counter

from support.peers import stop_process

from stress import caps, players, wires
from stress.players import FINISHED, RECEIVER, SENDER, Ledger, Order

PATIENCE = 20
LOST_WITHIN = 1.0
PHASE_NAMES = ("in set-up", "at work", "closing", "afterwards")


class BrokenPromise(Exception):
    pass


class Match:
    """Rounds at one address. A process that survives a round plays the next one too."""

    def __init__(self, address, options, tally):
        self.ledger = Ledger.from_buffer(mmap.mmap(-1, ctypes.sizeof(Ledger)))
        self.place, self.tally, self.seats = (address, options), tally, {}
        self.slowest_loss = 0.0
        process, pipe = caps.fork(lambda pipe: pipe.send(players.allowance(*self.place)))
        self.allowed = pipe.recv()
        process.join()
        process.close()
        pipe.close()

    def play(self, seed):
        dice, ledger = random.Random(seed), self.ledger
        ctypes.memset(ctypes.byref(ledger), 0, ctypes.sizeof(Ledger))
        self.fill_seats()
        listener = dice.randrange(2)
        for role, (_, pipe) in self.seats.items():
            pipe.send(Order(seed, role, role == listener))
            self.hear(role)
        early = dice.random() < 0.25
        if not early:
            enough = dice.randint(1, 12)
            self.until(lambda: ledger.received >= enough, "the first messages")
        for _ in range(dice.choice([0, 1, 2, 4])):
            time.sleep(dice.expovariate(3000 if early else 700))
            dice.choice([self.stop, self.interrupt])(dice.randrange(2), dice)
        time.sleep(dice.expovariate(2000 if early else 500))
        ledger.enough = closes = not early and dice.random() < 0.25
        if closes:
            self.until(lambda: ledger.phase[SENDER] >= players.CLOSING, "the start of close")
        killed_at = None
        if closes and dice.random() < 0.3:
            dice.choice([self.stop, self.interrupt])(dice.randrange(2), dice)
        else:
            killed_at = self.kill(dice.randrange(2))
        self.until(lambda: all(ledger.phase[role] == FINISHED for role in self.seats), "the end")
        for role, (_, pipe) in self.seats.items():
            pipe.send(None)
            self.hear(role)
        self.tally["messages"] += ledger.received
        self.tally["calls ended by Ctrl-C"] += sum(ledger.interrupts)
        if killed_at and (delay := ledger.lost_at - killed_at) > self.slowest_loss:
            self.slowest_loss = delay

    def fill_seats(self):
        for role in (SENDER, RECEIVER):
            if role not in self.seats:
                others = [pipe for _, pipe in self.seats.values()]
                self.seats[role] = caps.fork(self.sit, others)
                self.hear(role)

    def sit(self, pipe, others):
        for other in others:
            other.close()
        players.serve(pipe, self.ledger, *self.place, self.allowed)

    def note(self, event, role):
        self.tally["events"] += 1
        self.tally[f"{event} {PHASE_NAMES[self.ledger.phase[role]]}"] += 1

    def kill(self, role):
        self.ledger.killing = True
        self.note("kills", role)
        self.vacate(role)
        return time.monotonic()

    def stop(self, role, dice):
        pid = self.seats[role][0].pid
        stop_process(pid, 1)
        self.note("stops", role)
        time.sleep(0.3 if dice.random() < 0.01 else dice.expovariate(500))
        if dice.random() < 0.5:
            self.interrupt(1 - role, dice)  # most likely in a wait that only Ctrl-C can end
            time.sleep(dice.expovariate(2000))
        os.kill(pid, signal.SIGCONT)

    def interrupt(self, role, dice):
        before = self.ledger.signals[role]
        self.note("interrupts", role)
        os.kill(self.seats[role][0].pid, signal.SIGINT)
        # Python itself misses a signal that comes just before it blocks to read the pipe.
        self.until(
            lambda: self.ledger.signals[role] > before or self.ledger.phase[role] == FINISHED,
            "the handling of Ctrl-C",
        )

    def until(self, test, what):
        start = time.monotonic()
        while not test():
            waited = time.monotonic() - start
            time.sleep(min(0.0001 + waited / 10, 0.05))
            for role, (_, pipe) in self.seats.items():
                if waited > 0.05 and pipe.poll():
                    self.hear(role)
            if waited > PATIENCE:
                self.hang(what)

    def hear(self, role):
        process, pipe = self.seats[role]
        if not pipe.poll(PATIENCE):
            self.hang("an answer")
        try:
            complaint = pipe.recv()
        except (EOFError, ConnectionError):
            process.join()
            complaint = f"a process ended with {process.exitcode}"
        if complaint:
            raise BrokenPromise(complaint)

    def hang(self, what):
        for process, _ in self.seats.values():
            os.kill(process.pid, signal.SIGALRM)  # prints its stacks
            os.kill(process.pid, signal.SIGCONT)
            process.join(1)
        state = {name: getattr(self.ledger, name) for name in ("sent", "received", "killing")}
        raise BrokenPromise(f"a hang, waiting for {what}: {state}")

    def vacate(self, *roles):
        for role in roles:
            process, pipe = self.seats.pop(role)
            process.kill()
            process.join()
            process.close()
            pipe.close()


def run(name, events, seed, total):
    tally, failures = Counter(), 0
    with wires.reserve(name) as (address, options):
        match = Match(address, options, tally)
        while tally["events"] < events and failures < 5:
            tally["rounds"] += 1
            try:
                match.play(round_seed := seed * 10**6 + total["rounds"] + tally["rounds"])
            except BrokenPromise as error:
                print(f"{name}, round {round_seed}: {error}", flush=True)
                failures += 1
                match.vacate(*match.seats)
        match.vacate(*match.seats)
    failures += match.slowest_loss > LOST_WITHIN
    print(
        f"{name}: {tally['events']:,} events in {tally['rounds']:,} rounds, {failures} failures;",
        f"the slowest PeerLostError took {match.slowest_loss * 1000:.0f} ms",
        flush=True,
    )
    total.update(tally, failures=failures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--wires", nargs="+", choices=wires.EVERY, default=wires.EVERY)
    arguments = parser.parse_args()
    caps.cap(120 + arguments.events // 4)
    total = Counter()
    for name in arguments.wires:
        run(name, arguments.events / len(arguments.wires), arguments.seed, total)
    for what, number in sorted(total.items()):
        print(f"{number:>9,} {what}")
    raise SystemExit(total["failures"] > 0)


if __name__ == "__main__":
    main()
