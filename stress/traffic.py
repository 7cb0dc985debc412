"""Messages of every kind. A seed and a number fix each one, so its receiver can check it."""

import random

import numpy as np
from support.payloads import noise

import pinwire

KINDS = ("small", "medium", "large", "strided", "structure", "shared", "view", "window")
LARGEST = 3 << 20
ROWS, ROW = 256, 4096
POISON = 0xEE
NOISE = noise(2 * LARGEST)
WINDOW = NOISE[: ROWS * ROW].reshape(ROWS, ROW)  # what each row holds once it has been written

_SIZES = {"small": (1, 2048), "medium": (2048, 64 << 10), "large": (64 << 10, LARGEST)}


class Letter:
    def __init__(self, seed, number):
        dice = random.Random(seed << 32 | number)
        self.number, self.kind = number, dice.choice(KINDS)
        least, most = _SIZES.get(self.kind, (64, 1 << 20))
        if self.kind == "window":
            least, most = _SIZES["small"]
            self.rows = dice.sample(range(ROWS), dice.choice([1, 8, 100]))
        size = int(least * (most / least) ** dice.random())
        self.bytes = NOISE[dice.randrange(LARGEST) :][:size]
        self.sync = self.kind != "view" and dice.random() < 0.2
        self.copy = self.kind != "view"
        self.in_place = dice.random() < 0.5

    def _shaped(self, array):
        if self.kind != "structure":
            return array
        return {"parts": np.array_split(array, 7), "number": self.number, "text": "x" * 100}

    def blank(self):
        """Poisoned memory, and a message or a target that lies in it."""
        size = self.bytes.size
        if self.kind in ("shared", "view"):
            memory = pinwire.empty(size, "uint8")
        elif self.kind == "strided":
            memory = np.empty(2 * size, np.uint8)[::-2]
        else:
            memory = np.empty(size, np.uint8)
        memory[:] = POISON
        return memory, self._shaped(memory)

    def written(self):
        memory, message = self.blank()
        memory[:] = self.bytes
        return memory, message

    def matches(self, message):
        if self.kind == "structure":
            if (message["number"], message["text"]) != (self.number, "x" * 100):
                return False
            message = np.concatenate(message["parts"])
        return np.array_equal(message, self.bytes)
