"""An elastic job: ranks fit a linear model together, one is killed, and the rest finish it.

Each step sums the ranks' gradients. After the death the survivors shrink the group, agree on where
to resume, and share out the dead rank's rows. The result is checked against NumPy's.

    python examples/elastic.py [--small]
"""

import multiprocessing
import os
import signal
import sys

import numpy as np

import pinwire

RANKS, VICTIM, STEPS, DEATH_AT = 4, 0, 60, 25


def make_data(rows, columns):
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((rows, columns))
    return inputs, inputs @ rng.standard_normal(columns) + rng.standard_normal(rows)


def recover(group, step, weights):
    """Returns a group of the survivors, and the state of the one that has got furthest."""
    while True:
        with group:
            group = group.shrink()
        try:
            # Ranks can disagree about whether the last collective finished.
            step, weights = max(group.allgather((step, weights)), key=lambda state: state[0])
            return group, step, weights
        except (pinwire.PeerLostError, pinwire.GroupTimeoutError):
            continue  # another rank has died meanwhile


def train(address, rank, shape):
    inputs, targets = make_data(*shape)
    group, step, weights = pinwire.group(address, rank, RANKS), 0, np.zeros(shape[1])
    while step < STEPS:
        if rank == VICTIM and step == DEATH_AT:
            os.kill(os.getpid(), signal.SIGKILL)
        rows = slice(group.rank, None, group.size)
        gradient = inputs[rows].T @ (inputs[rows] @ weights - targets[rows]) / len(inputs)
        try:
            weights, step = weights - 0.7 * group.allreduce(gradient), step + 1
        except (pinwire.PeerLostError, pinwire.GroupTimeoutError) as error:
            print(f"{error}\n", end="")
            group, step, weights = recover(group, step, weights)
    with group:
        assert np.allclose(weights, np.linalg.lstsq(inputs, targets, rcond=None)[0])
        if group.rank == 0:
            print(f"{group.size} of {RANKS} ranks finished {step} steps; the weights are checked")


def main():
    shape = (2_000, 20) if "--small" in sys.argv else (100_000, 200)
    address = f"shm://elastic-{os.getpid()}"
    ranks = [
        multiprocessing.Process(target=train, args=(address, rank, shape)) for rank in range(RANKS)
    ]
    for process in ranks:
        process.start()
    for rank, process in enumerate(ranks):
        process.join()
        assert process.exitcode == (-signal.SIGKILL if rank == VICTIM else 0)


if __name__ == "__main__":
    main()
