"""When the replicas may not have reached PostgreSQL, which decides what they can know of each other's calls."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import monotonic

# The promise: other replicas learn of a stored call in this time.
LEARN_SECONDS = 1
# An outage counts for this much longer, while the replicas connect again.
RECONNECT_SECONDS = 2


@dataclass
class Outages:
    spans: list[tuple[float, float]] = field(default_factory=list)

    @contextmanager
    def during(self) -> Iterator[None]:
        start = monotonic()
        self.spans.append((start, math.inf))
        yield
        self.spans[-1] = (start, monotonic() + RECONNECT_SECONDS)

    def hid(self, stored_at: float) -> bool:
        """Whether one may have kept other replicas from learning of a call that was stored by then."""
        return any(start <= stored_at + LEARN_SECONDS and stored_at <= end for start, end in self.spans)
