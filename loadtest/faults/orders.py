"""What the callers that repeat, wait or race note for the checker. An order is one wish, however often it is sent."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum

# A reply's code is toolgate's error code, or one of these.
OK = "OK"
GAVE_UP = "GAVE_UP"
BROKEN = "BROKEN"
REFUSED = "REFUSED"
NOT_RECORDED = "NOT_RECORDED"
# After these, the caller cannot know what its request did or collected.
LOST = (GAVE_UP, BROKEN, NOT_RECORDED)
TRY_AGAIN = (*LOST, REFUSED, "UNAVAILABLE", "APPROVAL_REQUIRED", "STILL_RUNNING")

# The writes of the skill. The second needs approval.
STEPS = ("cart", "pay", "ship")


class Kind(Enum):
    KEYED = "keyed"
    HASTY = "hasty"
    CAREFUL = "careful"
    APPROVED = "approved"
    SKILL = "skill"
    BALANCE = "balance"
    BUDGET = "budget"
    CALLS = "calls"


@dataclass
class Reply:
    code: str
    replica: int
    tool: str
    # Only of a tool's result.
    request_id: str = ""
    text: str = ""
    is_replay: bool = False
    call_id: str = ""
    # The promises say that this request repeats a stored call, so it may not act, though it has no key.
    is_protected: bool = False

    def is_final(self) -> bool:
        return self.is_replay or self.code not in TRY_AGAIN

    def __str__(self) -> str:
        marks = " replay" * self.is_replay + " protected" * self.is_protected
        return f"{self.code}{marks} at {self.replica}"


@dataclass
class Order:
    kind: Kind
    name: str
    is_keyed: bool
    replies: list[Reply] = field(default_factory=list)
    # For a racer: the calls that its limit allowed, at most, when it got its reply.
    limit: int = 0

    def writes(self) -> list[str]:
        """The ids that the upstream sees."""
        return [f"{self.name}-{step}" for step in STEPS] if self.kind is Kind.SKILL else [self.name]

    def has(self, code: str) -> bool:
        return any(reply.code == code for reply in self.replies)


@dataclass
class Book:
    orders: list[Order] = field(default_factory=list)
    counts: Counter[Kind] = field(default_factory=Counter)
    # Each write that the approver has approved, and how often the upstream had seen it by then.
    approved: dict[str, int] = field(default_factory=dict)
    # The calls that each racers' limit allows. It is raised here before toolgate is asked to.
    limits: Counter[Kind] = field(default_factory=Counter)

    def open(self, kind: Kind, is_keyed: bool = False) -> Order:
        self.counts[kind] += 1
        self.orders.append(Order(kind, f"{kind.value}-{self.counts[kind]}", is_keyed))
        return self.orders[-1]

    def of(self, kind: Kind) -> list[Order]:
        return [order for order in self.orders if order.kind is kind]
