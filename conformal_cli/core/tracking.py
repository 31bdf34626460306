"""Thresholds that follow the misses: label by label for `predict --online`, and step by step for `adapt`.

Each limit depends on the one before, so `follow` is a plain loop. Its moves are computed beforehand, as arrays.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import ceil, exp, floor, inf
from typing import Self

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.draws import mix
from conformal_cli.core.ranks import at_rank, conformal_rank, evenly_ranked, exact

_WINDOW = 499
# The logarithm of a limit of 0: exp gives exactly 0 for it, and JSON can hold it.
ZERO = -750.0
_HIGHEST = 700.0
# A limit may fall to this share of where it began.
_LOG_LOWEST = math.log(1e-3)
# What was issued speaks for the present limit only while the two are within this factor.
_TRUSTED_RATIO = 1.25
_MISSES_ACROSS_A_GAP = 3
# Below 0 the limit is infinite, and the level only records misses that are still to be made up for.
_LOWEST_LEVEL = -0.2
# How many more of a window's highest scores are sorted than its limit needs, so that it seldom needs others.
_SPARE_SCORES = 64
# A label as it arrives: its score as compared with a limit; which of the limits so far its row was issued; the move
# after a hit and after a miss; and its score.
Arrival = tuple[float, int, float, float, float]
_NO_SCORE = float("nan")
# Changes neither the level nor the window, so that `limit_at` can share the loop that follows labels.
_STANDSTILL: Arrival = (0.0, 0, 0.0, 0.0, _NO_SCORE)
_FIRST_ERA_STEPS = 16


def window_size(alpha: float) -> int:
    return max(_WINDOW, ceil(5 / alpha))


@dataclass
class StepSizes:
    """The size that each step's misses are divided by, so that a row weighs the same in a quiet step as in a busy one.

    That is the second-largest step of this era and the one before: the largest may be a backfill, which would slow
    every later step. Each era is as long as all before it, so any rhythm comes to fit in, and old sizes still lapse.
    """

    steps: int = 0
    largest: int = 0
    second: int = 0
    earlier_largest: int = 0
    earlier_second: int = 0

    def add(self, rows: int) -> int:
        """The size for a new step of this many rows, which is never below its own."""
        if self.steps >= _FIRST_ERA_STEPS and self.steps.bit_count() == 1:
            self.earlier_largest, self.earlier_second = self.largest, self.second
            self.largest = self.second = 0
        self.steps += 1
        _, self.second, self.largest = sorted([self.second, self.largest, rows])
        return max(rows, sorted([self.largest, self.second, self.earlier_largest, self.earlier_second])[-2])


@dataclass(frozen=True)
class Step:
    """One step began at `position`, and its misses are divided by `rows`. Its labels may come in instalments."""

    position: float
    rows: int
    awaited: int
    # A fingerprint of the step's rows, labelled or not, by which a later instalment is known.
    fingerprint: str | None = None


@dataclass(frozen=True)
class Batch:
    """Some labelled rows of one cell. Either what was issued is known, or the scores are, or both."""

    labels: int
    issued_misses: int | None
    scores: Array | None
    # The scores as they are compared with a limit.
    judged: Array | None
    # Whether any result could have been smaller. With --non-empty, sets of one class cannot.
    can_shrink: bool = True

    def misses_at(self, limit: float) -> int:
        assert self.judged is not None
        return self.labels - int(np.count_nonzero(self.judged <= limit))


@dataclass(slots=True)
class Tracker(ABC):
    """One cell's state. `delay` is the most other rows of the cell that have awaited labels at once, online."""

    alpha: float
    position: float
    delay: int = 0
    labels: int = 0
    misses: int = 0
    step: Step | None = None
    sizes: StepSizes = field(default_factory=StepSizes)
    limit: float = field(init=False, default=inf)

    def __post_init__(self) -> None:
        self.move_to(self.position)

    def move_to(self, position: float) -> None:
        self.position = position
        self.limit = self.limit_at(position)

    @abstractmethod
    def limit_at(self, position: float) -> float: ...

    @abstractmethod
    def at_least_as_wide_as(self, looser: Self) -> None: ...

    # Label by label

    @abstractmethod
    def online_move(self, missed: int, delay: Array) -> Array: ...

    @abstractmethod
    def follow(self, arrivals: Iterable[Arrival]) -> list[float]:
        """The limit before these labels, then after each."""

    def note(self, misses: int, labels: int, awaiting: int = 0) -> None:
        self.labels += labels
        self.misses += misses
        self.delay = max(self.delay, awaiting)

    # Step by step

    @abstractmethod
    def _trusted_range(self, position: float) -> tuple[float, float]:
        """The narrowest and the widest limit whose results can stand for those of `position`."""

    @abstractmethod
    def _move_by(self, batch: Batch, excess: float, rows: int) -> None:
        """`excess` is how many more misses there were than alpha allows."""

    def take(self, batch: Batch, step: Step) -> None:
        """Rows count as they were issued, unless that was far from the present limit.

        Otherwise the misses of a stale threshold, however old, would keep pushing this one.
        """
        issued = batch.issued_misses
        if issued is None:
            issued = batch.misses_at(self.limit)
        misses = issued
        if batch.judged is not None:
            narrowest, widest = self._trusted_range(step.position)
            misses = min(max(issued, batch.misses_at(widest)), batch.misses_at(narrowest))
        self._move_by(batch, misses - self.alpha * batch.labels, step.rows)
        self.note(issued, batch.labels)
        awaited = step.awaited - batch.labels
        stays_open = awaited > 0 and step.fingerprint is not None and step.position < inf
        self.step = replace(step, awaited=awaited) if stays_open else None


@dataclass(slots=True)
class LogTracker(Tracker):
    """Moves the logarithm of the limit, so that it needs no unit.

    A logarithm cannot leave 0 or infinity, so from there the limit goes straight to one of the cell's own scores.
    """

    floor: float | None = None
    # Until it has this many labels, a cell that calibration could not bound has its largest score as its limit.
    first_labels: int = 0

    def __post_init__(self) -> None:
        if self.floor is None:
            self._start_at(exp(self.position))
        self.move_to(self.position)

    @property
    def needs_scores(self) -> bool:
        return not 0 < self.limit < inf or self.labels < self.first_labels

    def _start_at(self, limit: float) -> None:
        position = math.log(limit) if limit > 0 else ZERO
        self.floor = max(position + _LOG_LOWEST, ZERO)
        self.move_to(position)

    def limit_at(self, position: float) -> float:
        return exp(min(position, _HIGHEST)) if position < inf else inf

    def at_least_as_wide_as(self, looser: Self) -> None:
        if self.limit < looser.limit < inf:
            self.floor = looser.floor if not self.limit else self.floor
            self.move_to(looser.position)

    def online_move(self, missed: int, delay: Array) -> Array:
        return (missed - self.alpha) / np.maximum(delay + 1, 10)

    def follow(self, arrivals: Iterable[Arrival]) -> list[float]:
        limits = [self.limit]
        arrivals = iter(arrivals)
        while (is_young := self.labels + len(limits) <= self.first_labels) or not 0 < self.limit < inf:
            if (arrival := next(arrivals, None)) is None:
                return limits
            if is_young or arrival[-1] > 0 or self.limit:
                self._widen_to(arrival[-1])
            limits.append(self.limit)
        assert self.floor is not None
        position, lowest = self.position, self.floor
        for judged, issued, hit, miss, _ in arrivals:
            position += hit if judged <= limits[issued] else miss
            if position < lowest:
                position = lowest
            limits.append(exp(position if position < _HIGHEST else _HIGHEST))
        self.position, self.limit = position, limits[-1]
        return limits

    def _widen_to(self, score: float) -> None:
        if score > self.limit or self.limit == inf:
            # A hair more, since exp(log(score)) can fall short of the score.
            self._start_at(score * (1 + 1e-12))

    def _trusted_range(self, position: float) -> tuple[float, float]:
        limit = self.limit_at(position)
        return limit / _TRUSTED_RATIO, limit * _TRUSTED_RATIO

    def _move_by(self, batch: Batch, excess: float, rows: int) -> None:
        assert self.floor is not None
        scores = batch.scores
        if self.limit == inf or self.labels < self.first_labels:
            assert scores is not None
            rank = min(conformal_rank(len(scores), exact(self.alpha)), len(scores))
            self._widen_to(float(np.partition(scores, rank - 1)[rank - 1]))
            return
        before = self.limit
        if before:
            self.move_to(max(self.position + excess / max(rows, 10), self.floor))
        if scores is None or excess <= 0:
            return
        # Where the limit covered no score above 0, as with sparse counts, steps would be slow to reach one.
        positive = scores[scores > 0]
        too_many = max(_MISSES_ACROSS_A_GAP, self.alpha * rows) if before else 1
        if len(positive) >= too_many and positive.min() > before:
            enough = at_rank(np.sort(scores), len(scores) - ceil(self.alpha * len(scores)))
            self._widen_to(max(enough, float(positive.min())))


@dataclass(slots=True)
class LevelTracker(Tracker):
    """Adaptive conformal inference: moves the miss rate at which a window of recent scores is cut."""

    window: deque[float] = field(default_factory=deque)
    # Keeping scores sorted is most of the work, and few are near the limit. So only those from `_bar` up are kept so.
    _bar: float = field(init=False, default=-inf)
    _highest: list[float] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        self._sort_highest(self.alpha)
        self.move_to(self.position)

    def _sort_highest(self, share: float) -> None:
        ordered = sorted(self.window)
        left_out = len(ordered) - ceil(share * len(ordered)) - _SPARE_SCORES
        self._bar = ordered[left_out] if left_out > 0 else -inf
        self._highest = ordered[bisect_left(ordered, self._bar) :]

    def limit_at(self, position: float) -> float:
        _, limits = self._walk(position, [_STANDSTILL])
        return limits[-1]

    def at_least_as_wide_as(self, looser: Self) -> None:
        self.move_to(min(self.position, looser.position))

    def online_move(self, missed: int, delay: Array) -> Array:
        # Long delays need smaller moves, or the level overshoots before the first answer arrives.
        return (self.alpha - missed) * np.minimum(0.5 / (delay + 1), 0.005)

    def follow(self, arrivals: Iterable[Arrival]) -> list[float]:
        self.position, limits = self._walk(self.position, arrivals)
        self.limit = limits[-1]
        if len(limits) > len(self.window):
            # All scores are new, and the bar may be far lower than they need.
            self._sort_highest(self.alpha)
        return limits

    def _walk(self, level: float, arrivals: Iterable[Arrival]) -> tuple[float, list[float]]:
        """The last level, and the limits as `follow` gives them. A method call for each row would add half again."""
        window, highest, bar = self.window, self._highest, self._bar
        # The gaps around the window's scores, into which a new one can fall.
        gaps = len(window) + 1.0
        is_full = len(window) == window.maxlen
        limits = [self.limit]
        for judged, issued, hit, miss, score in arrivals:
            level += hit if judged <= limits[issued] else miss
            if score is not _NO_SCORE:
                if not is_full:
                    gaps += 1
                    is_full = len(window) + 1 == window.maxlen
                elif (oldest := window.popleft()) >= bar:
                    del highest[bisect_left(highest, oldest)]
                window.append(score)
                if score >= bar:
                    insort(highest, score)
            from_top = floor(gaps * level + 1e-9)
            if from_top < 1:
                limits.append(inf)
            elif from_top <= len(highest):
                limits.append(highest[-from_top])
            elif from_top > len(window):
                limits.append(-inf)
            else:
                self._sort_highest(from_top / len(window))
                highest, bar = self._highest, self._bar
                limits.append(highest[-from_top])
        return level, limits

    def _trusted_range(self, position: float) -> tuple[float, float]:
        return self.limit_at(position + self.alpha / 2), self.limit_at(position - self.alpha / 2)

    def _move_by(self, batch: Batch, excess: float, rows: int) -> None:
        level = self.position - excess * min(0.25 / rows, 0.005)
        highest = 1.0 if batch.can_shrink else max(self.position, self.alpha)
        if batch.scores is not None:
            # A full step replaces the whole window, and a quiet one or an instalment its share of it.
            assert self.window.maxlen is not None
            self.window.extend(window_sample(np.sort(batch.scores), ceil(self.window.maxlen * batch.labels / rows)))
            self._sort_highest(self.alpha)
        self.move_to(min(max(level, _LOWEST_LEVEL), highest))


def window_sample(ordered: Array, size: int) -> list[float]:
    """Up to `size` of the sorted scores, at even ranks."""
    return [float(f"{value:.8g}") for value in ordered.take(_sampled_places(len(ordered), size)).tolist()]


@lru_cache(maxsize=1024)
def _sampled_places(count: int, size: int) -> Array:
    places = evenly_ranked(count, size) - 1
    # A window forgets from the front, which must not be its low end.
    return places[np.argsort(mix(np.arange(len(places), dtype=np.uint64)))]
