"""What every load generator is given, and what it gives back."""

from dataclasses import dataclass

from .client import Address, Request
from .processes import Server


@dataclass(frozen=True)
class Exchange:
    request: Request
    status: int
    # None stands for any result that is not an error.
    body: bytes | None


@dataclass(frozen=True)
class Side:
    """A server, what it is asked, and what it must respond with."""

    name: str
    server: Server
    exchange: Exchange
    is_billed: bool = False
    is_http2: bool = False


@dataclass(frozen=True)
class Load:
    seconds: float
    connections: int
    # For h2load, which ends with no request in flight only if it is given a count.
    requests: int = 0
    pause_ms: int = 0


@dataclass(frozen=True)
class Run:
    responses: int
    seconds: float
    p50_ms: float
    p99_ms: float
    max_ms: float

    def rate(self) -> float:
        return self.responses / self.seconds


Target = tuple[Address, Exchange]
