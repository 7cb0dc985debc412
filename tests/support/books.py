"""Callbacks for a registration cache that only keep books."""

import itertools


class Books:
    """Handles count up from 1. Deregistering one twice is recorded, so that a test can see it."""

    def __init__(self):
        self.live, self.asked, self.ended = {}, [], []
        self._handles = itertools.count(1)

    def register(self, key):
        self.asked.append(key)
        handle = next(self._handles)
        self.live[handle] = key
        return handle

    def deregister(self, handle):
        self.ended.append(handle)
        del self.live[handle]

    def balanced(self):
        return sorted(self.ended) == list(range(1, len(self.asked) + 1))
