"""The two processes that `kills` disturbs. Each checks the promises from its own side."""

import ctypes
import gc
import signal
import time
import traceback
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count, starmap
from typing import NamedTuple

import numpy as np
from support import leaks
from support.peers import eventually

import pinwire
from pinwire._memory.host import allocation
from stress.traffic import POISON, ROW, ROWS, WINDOW, Letter

SENDER, RECEIVER = range(2)
PHASES = SETTING_UP, WORKING, CLOSING, FINISHED = range(4)
GLANCE = 0.02  # during set-up there may be no connection yet to report the peer's death


class Ledger(ctypes.Structure):
    """What is true of a round, in memory that all three processes share."""

    _fields_ = (
        ("phase", ctypes.c_int * 2),
        ("signals", ctypes.c_int * 2),  # SIGINTs handled
        ("interrupts", ctypes.c_int * 2),  # those of them that came within a call of pinwire
        ("sent", ctypes.c_int),
        ("received", ctypes.c_int),
        ("resent", ctypes.c_int),
        ("closed", ctypes.c_bool),  # the sender's `close` has returned
        ("enough", ctypes.c_bool),
        ("killing", ctypes.c_bool),
        ("lost_at", ctypes.c_double),
    )


class Order(NamedTuple):
    seed: int
    role: int
    listens: bool


def holdings():
    allocation.trim()
    found = leaks.descriptors() + leaks.mappings() + leaks.native_threads()
    del found["anon_inode:[eventpoll]"]  # a bounded pool
    return found


def allowance(address, options):
    """What a process may keep after it has used and closed a connection."""
    with (
        pinwire.listen(address, **options) as listener,
        pinwire.connect(address, **options) as near,
        listener.accept(30) as far,
    ):
        for number in range(40):
            letter = Letter(0, number)
            sending = near.isend(letter.written()[1], copy=letter.copy)
            assert letter.matches(far.recv(timeout=30))
            sending.wait(30)
    del listener, near, far, sending
    time.sleep(0.3)
    gc.collect()
    return holdings() | Counter(leaks.LIBRARY_THREADS)


class Player:
    def __init__(self, ledger, order, address, options):
        self.ledger, self.address, self.options = ledger, address, options
        self.seed, self.role, self.listens = order
        self.armed = False
        self.abandoned = []  # poisoned memory that nobody may write to any more
        signal.signal(signal.SIGINT, self.on_signal)

    def on_signal(self, *_):
        self.ledger.signals[self.role] += 1
        if self.armed:
            self.armed = False
            self.ledger.interrupts[self.role] += 1
            raise KeyboardInterrupt

    def attempt(self, function, *args, **keywords):
        """A list of the result, or an empty one if Ctrl-C ended the call."""
        result, call = [], starmap(partial(function, **keywords), [args])
        try:
            try:
                self.armed = True
                result.extend(call)  # no bytecode runs between the return and the storing
            finally:
                self.armed = False
        except KeyboardInterrupt:
            pass
        return result

    def insist(self, function, *args, **keywords):
        while not (result := self.attempt(function, *args, **keywords)):
            pass
        return result[0]

    def abandon(self, memory):
        memory[:] = POISON
        self.abandoned.append(memory)

    def meet(self, stack):
        """Returns None if the peer is killed first."""
        if self.listens:
            listener = stack.enter_context(
                self.insist(pinwire.listen, self.address, **self.options)
            )
        patience = 0.05
        while not self.ledger.killing:
            patience = min(2 * patience, 8)  # short for a dead listener, then long for a slow one
            with suppress(TimeoutError, pinwire.PeerLostError):
                if not self.listens:
                    conn = self.insist(
                        pinwire.connect, self.address, timeout=patience, **self.options
                    )
                    stack.callback(conn.close, 0)
                    self.insist(conn.send, None, 2**80)
                    return conn
                conn = self.insist(listener.accept, GLANCE)
                stack.callback(conn.close, 0)
                # An interrupted `connect` may leave a connection that has no other end.
                with suppress(pinwire.PeerClosedError):
                    self.insist(conn.recv, 2**80)
                    return conn
        return None

    def send(self, conn):
        remote = self.insist(conn.open_window, self.insist(conn.recv, 2**81))
        self.ledger.phase[SENDER] = WORKING
        while not self.ledger.enough:
            letter = Letter(self.seed, self.ledger.sent)
            if letter.kind == "window":
                self.use_window(remote, letter.rows)
            memory, message = letter.written()
            how = {"copy": letter.copy, "sync": letter.sync}
            while not self.attempt(conn.send, message, letter.number, **how):
                self.ledger.resent += 1  # it may have finished just before the interrupt
            self.ledger.sent += 1
            if letter.copy:
                memory[:] = POISON
        self.ledger.phase[SENDER] = CLOSING
        self.ledger.closed = bool(self.attempt(conn.close))

    def use_window(self, remote, rows):
        self.insist(remote.write, WINDOW, rows, rows)
        while not self.attempt(remote.read, back := np.zeros((len(rows), ROW), np.uint8), rows):
            self.abandon(back)
        assert np.array_equal(back, WINDOW[rows]), "wrong bytes from a window"

    def receive(self, conn):
        rows, views = np.zeros((ROWS, ROW), np.uint8), []
        window = self.insist(conn.expose, rows, writable=True)
        try:
            self.insist(conn.send, window.key, 2**81)
            self.ledger.phase[RECEIVER] = WORKING
            for number in count():
                letter = Letter(self.seed, number)
                message = self.receive_one(conn, letter)
                assert letter.matches(message), f"wrong bytes in {letter.kind} message {number}"
                if letter.kind == "window":
                    assert np.array_equal(rows[letter.rows], WINDOW[letter.rows]), "a lost write"
                if letter.kind == "view":
                    views = [*views[-3:], (letter, message)]
                self.ledger.received += 1
        finally:
            window.close()
            self.abandon(rows)
            assert all(letter.matches(view) for letter, view in views), "a view changed"

    def receive_one(self, conn, letter):
        while (tag := self.insist(conn.probe, timeout=None).tag) != letter.number:
            is_repeat = tag >= 2**80 or (tag < letter.number and self.ledger.resent)
            assert is_repeat, f"{letter.kind} message {letter.number} was lost, and {tag} came"
            with suppress(TimeoutError):
                self.attempt(conn.recv, tag, timeout=GLANCE)
        if not letter.in_place:
            return self.insist(conn.recv, tag)
        while True:
            memory, target = letter.blank()
            status = []
            try:
                status = self.attempt(conn.recv_into, target, tag)
            finally:
                if not status:
                    self.abandon(memory)
            if status:
                return status[0].value

    def play(self):
        ledger = self.ledger
        with ExitStack() as stack:
            if (conn := self.meet(stack)) is None:
                return
            try:
                (self.send if self.role == SENDER else self.receive)(conn)
            except pinwire.PeerLostError:
                ledger.lost_at = time.monotonic()
                gave_up = ledger.phase[SENDER] >= CLOSING and ledger.interrupts[SENDER]
                assert ledger.killing or gave_up, "a live peer was reported lost"
                assert not ledger.closed, "a peer that had closed was reported lost"
            except pinwire.PeerClosedError:
                assert ledger.phase[SENDER] >= CLOSING, "a crash looked like the end of the data"
                assert ledger.received >= ledger.sent, "a send was lost in a clean close"
            if self.role == RECEIVER and conn.transport == "shm":
                assert ledger.received >= ledger.sent, "a finished send was lost"
        assert all((memory == POISON).all() for memory in self.abandoned), "a late write"


def serve(pipe, ledger, address, options, allowed):
    """Plays round after round until it is killed. Each answer is None, or what went wrong."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()
    allowed["pipe"] = leaks.descriptors()["pipe"]  # those of multiprocessing
    pipe.send(None)
    while True:
        order = pipe.recv()
        player = Player(ledger, order, address, options)
        pipe.send(None)
        try:
            player.play()
            ledger.phase[order.role] = FINISHED
            player.abandoned.clear()
            pipe.recv()  # the peer has finished too, so it holds nothing of ours
            gc.collect()
            eventually(lambda: not holdings() - allowed, 5)
            assert not holdings() - allowed, f"left behind: {holdings() - allowed}"
            pipe.send(None)
        except Exception:
            ledger.phase[order.role] = FINISHED
            pipe.send(traceback.format_exc())
