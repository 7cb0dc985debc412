"""One connection's tuner, on messages whose times the test makes up."""

import cython
from cython.cimports.pinwire._protocol.rndv import tuner


@cython.cclass
class BareTuner:
    def run(self, costs, count, nbytes, runs=1, likely=()):
        """Returns the method of each message. `costs` has each one's ns a byte, the guess first."""
        key = tuner.key_for(tuner.EAGER_SEND, nbytes, runs)
        candidates, chosen = sum([1 << method for method in costs]), []
        guess, early = next(iter(costs)), sum([1 << method for method in likely])
        for _ in range(count):
            method = tuner.choose(cython.address(self.tuner), key, candidates, guess, early)
            tuner.measure(cython.address(self.tuner), key, method, nbytes, costs[method] * nbytes)
            chosen.append(method)
        return chosen
