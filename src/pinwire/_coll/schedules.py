"""The algorithms between hosts, as lists of steps for the lowest rank of each host.

All of them run on one hypercube, so a host has at most log2(hosts) + 1 neighbours. If the number of
hosts is no power of two, the first hosts form pairs, and the even one of each pair stands for both.
"""

from typing import NamedTuple


class Step(NamedTuple):
    """Sends one range of blocks to a host while receiving another. Either may be empty."""

    host: int
    send_from: int
    send_to: int
    receive_from: int
    receive_to: int
    reduces: bool = False  # what arrives is combined with the blocks, and does not replace them


class Hypercube:
    def __init__(self, host: int, hosts: int) -> None:
        self.host, self.hosts = host, hosts
        self.corners = 1 << hosts.bit_length() - 1
        self._pairs = hosts - self.corners
        self._corner = self._corner_of(host)
        self._bits = [1 << shift for shift in range(self.corners.bit_length() - 1)]
        self._partner = host ^ 1 if host < 2 * self._pairs else None
        self._is_outside = self._partner is not None and host % 2 == 1

    def neighbours(self) -> list[int]:
        return sorted({step.host for step in self.recursive_doubling()})

    def recursive_doubling(self) -> list[Step]:
        """An allreduce of one block, in the fewest steps."""
        return self._with_partner(
            [Step(self._across(bit), 0, 1, 0, 1, True) for bit in self._bits], 1
        )

    def recursive_halving(self) -> list[Step]:
        """An allreduce of `corners` blocks, in the fewest bytes: reduce-scatter, allgather."""
        steps, first = [], 0
        for bit in reversed(self._bits):
            kept, given = (first + bit, first) if self._corner & bit else (first, first + bit)
            steps.append(Step(self._across(bit), given, given + bit, kept, kept + bit, True))
            first = kept
        steps += [Step(step.host, *step[3:5], *step[1:3]) for step in reversed(steps)]
        return self._with_partner(steps, self.corners)

    def allgather(self) -> list[Step]:
        """Each host starts with the block that has its number, and ends with all."""
        host, partner, hosts = self.host, self._partner, self.hosts
        if partner is not None and self._is_outside:
            return [
                Step(partner, host, host + 1, 0, 0),
                Step(partner, 0, 0, 0, host),
                Step(partner, 0, 0, host + 1, hosts),
            ]
        steps = [
            Step(
                self._across(bit),
                *self._face(self._corner, bit),
                *self._face(self._corner ^ bit, bit),
            )
            for bit in self._bits
        ]
        if partner is None:
            return steps
        return [
            Step(partner, 0, 0, partner, partner + 1),
            *steps,
            Step(partner, 0, partner, 0, 0),
            Step(partner, partner + 1, hosts, 0, 0),
        ]

    def broadcast(self, root: int) -> list[Step]:
        """Spreads one block from the host `root` along a binomial tree."""
        partner = self._partner
        if partner is not None and self._is_outside:
            return [Step(partner, 0, 1, 0, 0) if root == self.host else Step(partner, 0, 0, 0, 1)]
        distance = self._corner ^ self._corner_of(root)
        steps = [Step(root, 0, 0, 0, 1)] if root == partner else []
        for bit in self._bits:
            if distance < bit:
                steps.append(Step(self._across(bit), 0, 1, 0, 0))
            elif distance < 2 * bit:
                steps.append(Step(self._across(bit), 0, 0, 0, 1))
        if partner is not None and root != partner:
            steps.append(Step(partner, 0, 1, 0, 0))
        return steps

    def _with_partner(self, steps: list[Step], blocks: int) -> list[Step]:
        if self._partner is None:
            return steps
        if self._is_outside:
            return [Step(self._partner, 0, blocks, 0, 0), Step(self._partner, 0, 0, 0, blocks)]
        return [
            Step(self._partner, 0, 0, 0, blocks, True),
            *steps,
            Step(self._partner, 0, blocks, 0, 0),
        ]

    def _corner_of(self, host: int) -> int:
        return max(host // 2, host - self._pairs)

    def _host_at(self, corner: int) -> int:
        return corner + min(corner, self._pairs)

    def _across(self, bit: int) -> int:
        return self._host_at(self._corner ^ bit)

    def _face(self, corner: int, width: int) -> tuple[int, int]:
        """The range of hosts that the aligned run of `width` corners around `corner` stands for."""
        first = corner - corner % width
        return self._host_at(first), self._host_at(first + width)
