"""Distributions in fixed memory: exact counts and sums, and percentiles from fine buckets."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import ceil
from typing import Any, NamedTuple

# Bucket bounds, each about 6% above the last, so a bucket's middle is within 4% of its values.
_DECADE = (
    *(100, 106, 112, 118, 125, 132, 140, 150, 160, 170, 180, 190, 200, 212, 224, 236, 250, 265),
    *(280, 300, 315, 335, 355, 375, 400, 425, 450, 475, 500, 530, 560, 600, 630, 670, 710, 750),
    *(800, 850, 900, 950),
)
_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}


class Scale(NamedTuple):
    bounds: Sequence[float]  # Each bucket's upper end. One more holds all that is larger.
    typical: Sequence[float]  # The value reported for a percentile that falls in each bucket.
    shown: Sequence[float]  # The coarser bounds that `describe` reports counts for.
    factor: int  # Converts a value to the reported unit.


def _series(steps: Sequence[int], powers: range) -> list[float]:
    return [float(f"{step}e{power - 2}") for power in powers for step in steps]


_TIMES = _series(_DECADE, range(-7, 6))
_SIZES = [*range(1, 257), *(size for size in _series(_DECADE, range(2, 5)) if size > 256)]
SECONDS = Scale(
    _TIMES,
    [(low + high) / 2 for low, high in pairwise([0.0, *_TIMES])],
    _series((100, 250, 500), range(-4, 3)),
    1000,
)
COUNTS = Scale(_SIZES, _SIZES, [2**power for power in range(9)], 1)


class Histogram:
    def __init__(self, scale: Scale = SECONDS) -> None:
        self.count = 0
        self.sum = 0.0
        self._scale = scale
        self._counts = [0] * (len(scale.bounds) + 1)
        self._least, self._most = float("inf"), 0.0

    def add(self, values: Sequence[float], stride: int = 1) -> None:
        """With a `stride`, only every so many values are bucketed. The count and sum stay exact."""
        self.add_sample(values[::stride], len(values), sum(values))

    def add_sample(self, sample: Sequence[float], count: int, total: float) -> None:
        if not count:
            return
        self.count += count
        self.sum += total
        weight, heavier = divmod(count, len(sample))
        self._sort_in(sorted(sample), weight)
        self._sort_in(sorted(sample[:heavier]), 1)

    def _sort_in(self, values: list[float], weight: int) -> None:
        """Count sorted values, with one step in Python for each bucket and not for each value."""
        self._most = max([self._most, *values[-1:]])
        bounds, counts = self._scale.bounds, self._counts
        self._least = min([self._least, *values[:1]])
        start, stop = 0, bisect_right(values, bounds[-1])
        counts[-1] += (len(values) - stop) * weight
        while start < stop:
            bucket = bisect_left(bounds, values[start])
            end = bisect_right(values, bounds[bucket], start)
            counts[bucket] += (end - start) * weight
            start = end

    def describe(self) -> dict[str, Any]:
        scale, below = self._scale, list(accumulate(self._counts))
        figures: dict[str, Any] = dict.fromkeys(("sum", "mean", *_PERCENTILES, "max"))
        known = {"sum": self.sum}
        if self.count:
            known |= {"mean": self.sum / self.count, "max": self._most}
            known |= {name: self._at(below, share) for name, share in _PERCENTILES.items()}
        figures |= {name: round(value * scale.factor, 4) for name, value in known.items()}
        buckets = [
            [round(bound * scale.factor, 4), below[bisect_left(scale.bounds, bound)]]
            for bound in scale.shown
        ]
        return {"count": self.count, **figures, "buckets": buckets}

    def _at(self, below: list[int], share: float) -> float:
        bucket, typical = bisect_left(below, ceil(share * self.count)), self._scale.typical
        value = typical[bucket] if bucket < len(typical) else self._most
        return min(max(value, self._least), self._most)
