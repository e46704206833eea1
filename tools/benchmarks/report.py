"""A benchmark's figures, each beside its peer's from the same run."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median


class Median(float):
    """The median of some rounds. A row shows the lowest and the highest of them beside it."""

    rounds: list[float]

    def __new__(cls, rounds: Iterable[float]) -> Median:
        rounds = list(rounds)
        self = super().__new__(cls, median(rounds))
        self.rounds = rounds
        return self

    def times(self, factor: float) -> Median:
        return Median(each * factor for each in self.rounds)

    def inverse(self) -> Median:
        return Median(1 / each for each in self.rounds)


@dataclass(frozen=True)
class Row:
    """One measurement. The bounds are on `ours / peer`."""

    name: str
    unit: str
    ours: float
    peer: float
    peer_name: str
    at_most: float | None = None
    at_least: float | None = None

    @property
    def ratio(self) -> float:
        if not self.peer:  # As when neither side made an error.
            return math.inf if self.ours else 0
        return self.ours / self.peer

    @property
    def met(self) -> bool:
        return (self.at_most is None or self.ratio <= self.at_most) and (
            self.at_least is None or self.ratio >= self.at_least
        )

    def __str__(self) -> str:
        target = ""
        if self.at_most is not None:
            target = f"at most {self.at_most:g}"
        elif self.at_least is not None:
            target = f"at least {self.at_least:g}"
        if not self.met:
            target += ": MISSED"
        ours, peer = self._with_spread(self.ours), self._with_spread(self.peer)
        ratio = _figure(self.ratio)
        return f"| {self.name} | {ours} | {peer}: {self.peer_name} | {ratio} | {target} |"

    def _with_spread(self, figure: float) -> str:
        text = f"{_figure(figure)} {self.unit}"
        if isinstance(figure, Median) and len(figure.rounds) > 1:
            text += f" ({_figure(min(figure.rounds))} to {_figure(max(figure.rounds))})"
        return text


HEADER = "| Measurement | omni-run | Beside | Ratio | Target |\n|---|---|---|---|---|"


def _figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
