"""A benchmark's figures, each beside its peer's from the same run."""

from __future__ import annotations

from dataclasses import dataclass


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
        ours, peer = f"{_figure(self.ours)} {self.unit}", f"{_figure(self.peer)} {self.unit}"
        return f"| {self.name} | {ours} | {peer} ({self.peer_name}) | {self.ratio:.2f} | {target} |"


HEADER = "| Measurement | omni-run | Beside | Ratio | Target |\n|---|---|---|---|---|"


def _figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
