"""Thresholds that follow the misses. `adapt` and `predict --online` share these update rules."""

import math
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import ceil, exp

WINDOW = 499


def window_size(alpha: float) -> int:
    return max(WINDOW, ceil(5 / alpha))


@dataclass(slots=True)
class Tracker:
    """One cell's state. `delay` is the most other rows of the cell that have awaited labels at once."""

    alpha: float
    position: float
    delay: int = 0
    labels: int = 0
    misses: int = 0
    limit: float = field(init=False)

    def __post_init__(self) -> None:
        self.update(0, 0, 0, ())

    def update(self, misses: int, labels: int, awaiting: int, scores: Iterable[float]) -> float:
        """Count some labels, while `awaiting` other rows lack theirs. Returns the next limit."""
        raise NotImplementedError


@dataclass(slots=True)
class LogTracker(Tracker):
    """Moves the logarithm of a positive limit, so that it needs no unit and stays finite."""

    floor: float = -math.inf

    def update(self, misses: int, labels: int, awaiting: int, scores: Iterable[float]) -> float:
        self.labels += labels
        self.misses += misses
        if awaiting > (delay := self.delay):
            self.delay = delay = awaiting
        position = self.position + (misses - self.alpha * labels) / (delay + 1 if delay > 9 else 10)
        self.position = position = position if position > self.floor else self.floor
        self.limit = limit = exp(position if position < 700 else 700)
        return limit


@dataclass(slots=True)
class LevelTracker(Tracker):
    """Adaptive conformal inference: moves the miss rate at which a window of recent scores is cut."""

    window: deque[float] = field(default_factory=deque)
    ordered: list[float] = field(default_factory=list)

    def update(self, misses: int, labels: int, awaiting: int, scores: Iterable[float]) -> float:
        self.labels += labels
        self.misses += misses
        if awaiting > (delay := self.delay):
            self.delay = delay = awaiting
        # Long delays need smaller steps, or the level overshoots before the first answer arrives.
        self.position = level = self.position + (self.alpha * labels - misses) * (
            0.5 / (delay + 1) if delay > 99 else 0.005
        )
        window, ordered = self.window, self.ordered
        for score in scores:
            if len(window) == window.maxlen:
                del ordered[bisect_left(ordered, window[0])]
            window.append(score)
            insort(ordered, score)
        size = len(ordered)
        rank = ceil((size + 1) * (1 - level) - 1e-9)
        self.limit = limit = math.inf if rank > size else ordered[rank - 1] if rank > 0 else -math.inf
        return limit
