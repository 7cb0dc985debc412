"""Feeds each target random changes of its seeds. It needs no special build, and has no guidance."""

import argparse
import importlib
import random
from collections import Counter

from stress import caps
from stress.fuzz import TARGETS, prepare_process

UNDERSTOOD = ("accepted", "AuthError")  # no seed can know a proof


def mutate(seed, dice):
    data = bytearray(seed)
    for _ in range(dice.choice([1, 1, 2, 4])):
        data[dice.randrange(len(data))] = dice.choice([0, 1, 127, 255, dice.randrange(256)])
    return bytes(data[: dice.randrange(len(data))] if dice.random() < 0.1 else data)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=int, default=10_000, help="for each target")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    caps.cap(100 + arguments.inputs // 10)
    prepare_process()
    for name in TARGETS:
        target = importlib.import_module(f"stress.fuzz.{name}")
        # Seeds that the protocol has left behind would test only the first check.
        refused = [seed for seed in target.SEEDS if target.feed(seed) not in UNDERSTOOD]
        assert not refused, f"{name} has seeds that are not understood: {refused}"
        dice, outcomes = random.Random(arguments.seed), Counter()
        for _ in range(arguments.inputs):
            data = mutate(dice.choice(target.SEEDS), dice)
            try:
                outcomes[target.feed(data)] += 1
            except Exception as error:
                error.add_note(f"{name} was fed {data!r}")
                raise
        print(f"{name}:", ", ".join(f"{count} {word}" for word, count in outcomes.most_common()))
        assert len(outcomes) > 1


if __name__ == "__main__":
    main()
