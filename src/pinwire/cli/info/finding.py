"""What a check reports."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class State(StrEnum):
    OK = "ok"
    ABSENT = "absent"  # the machine lacks something that is optional
    LIMITED = "limited"  # pinwire works, more slowly or at a smaller scale
    FAILED = "failed"  # pinwire does not work
    UNKNOWN = "unknown"  # the check itself could not run


@dataclass(frozen=True)
class Finding:
    """Every state but OK comes with `why` and `advice`. `facts` is for programs."""

    summary: str
    facts: dict[str, Any] = field(default_factory=dict)
    state: State = State.OK
    why: str = ""
    advice: str = ""

    def limited(self, why: str, advice: str) -> "Finding":
        return Finding(self.summary, self.facts, State.LIMITED, why, advice)

    def failed(self, why: str, advice: str) -> "Finding":
        return Finding(self.summary, self.facts, State.FAILED, why, advice)
