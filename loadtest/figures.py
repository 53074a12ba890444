"""What a run finds: figures, each beside its target."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Self


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    at_most: float | None = None
    note: str = ""
    # What each round gave.
    rounds: Sequence[float] = ()

    @classmethod
    def ratio(
        cls, name: str, ours: Sequence[float], base: Sequence[float], unit: str, at_most: float | None = None
    ) -> Self:
        """Each round is compared with its own neighbour, which met the machine in the same mood."""
        rounds = [mine / theirs for mine, theirs in zip(ours, base, strict=True)]
        return cls(
            name, median(rounds), "x", at_most, f"{short(median(ours))} beside {short(median(base))} {unit}", rounds
        )

    def is_missed(self) -> bool:
        return self.at_most is not None and round(self.value, 2) > self.at_most

    def amount(self) -> str:
        return f"{self.value:.2f}x" if self.unit == "x" else f"{short(self.value)} {self.unit}"


@dataclass(frozen=True)
class Section:
    title: str
    figures: Sequence[Figure]
    # Markdown.
    text: str = ""
    # Only for the JSON.
    details: object = field(default=None)


def short(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"
