"""The set methods: each one's formula, what it learns, and the sets that follow from a limit. NumPy only.

A class is in the set when its score is at most the limit. Each formula is written once, over `Candidates`, and serves
calibration and prediction alike. Probability matrices are class-major, of shape (classes, rows).
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.lazy import lazy
from conformal_cli.core.limits import Limits
from conformal_cli.core.membership import FEW_CLASSES, Sets, SmallSets, softmax, top_classes
from conformal_cli.core.ranks import positions_within_runs, rows_of_cells
from conformal_cli.core.rows import ClassRows
from conformal_cli.core.ties import SLACK, rounded_down, with_tie_slack
from conformal_cli.kinds.method import Method, Param, by_name
from conformal_cli.schema.calibration import Learned, ParamValue

BLOCK_ROWS = 2**16
# Running sums in fixed point are exact, so they cannot depend on where a batch begins.
_MASS_UNIT = 2.0**45
_TOP_BITS = np.uint32(0x7FFFFFFF)
_SMALLEST_PROBABILITY = 1e-12
_CLUSTER_QUANTILES = [0.5, 0.6, 0.7, 0.8, 0.9]
_RANDOMIZED = Param("randomized", True)
_RAPS_PAPER = (
    "Angelopoulos, Bates, Malik and Jordan (2021), Uncertainty Sets for Image Classifiers using Conformal Prediction"
)
_BLOCK_CELLS = 2**22
_RANKED_CELLS = 2**17
_FEW_PAIRS = 2**16
# Picks a column with a value for each class, which broadcasts over a block.
_EVERY_CLASS: Any = np.s_[:, None]


# The (row, class) pairs that may enter a set, with the terms that set scores are written in


class RowTerms(Protocol):
    """What a score may ask of a candidate's row."""

    @property
    def draws(self) -> Array | None: ...

    @property
    def top(self) -> Array: ...

    @property
    def runner_up(self) -> Array: ...


@dataclass(eq=False, repr=False)
class Block:
    """At most BLOCK_ROWS rows, so that a row and a class pack into one sort key."""

    probs: Array
    draws: Array | None

    @lazy
    def top(self) -> Array:
        return self.probs.max(axis=0).astype(np.float64)

    def at(self, labels: Array, rows: Array) -> Array:
        if not self.probs.flags.c_contiguous:
            return self.probs[labels, rows]
        return self.probs.reshape(-1).take(labels * np.intp(self.probs.shape[1]) + rows)

    @lazy
    def runner_up(self) -> Array:
        is_top = self.probs == self.top.astype(self.probs.dtype)
        below = (self.probs * ~is_top).max(axis=0)
        return np.where(is_top.sum(axis=0, dtype=np.int32) > 1, self.top, below)

    def lowest_on_the_way(self, order: Array) -> Array:
        """For each class, the smallest probability from the row's likeliest class to it, going along `order`."""
        lowest = self.probs.take(order, axis=0)
        top = top_classes(lowest)
        classes = len(lowest)
        for label in range(1, classes):
            np.minimum(lowest[label], lowest[label - 1], out=lowest[label], where=top < label)
        for label in reversed(range(classes - 1)):
            np.minimum(lowest[label], lowest[label + 1], out=lowest[label], where=top > label)
        return lowest.take(np.argsort(order), axis=0)

    @lazy
    def total(self) -> Array:
        return self.probs.sum(axis=0).astype(np.float64)

    def largest(self, rank: Array) -> Array:
        """For each row, a probability that its `rank` best classes all reach."""
        classes, rows = self.probs.shape
        deepest = int(np.clip(np.max(rank), 1, classes))
        if deepest == 1:
            return self.top
        if classes < 8 * deepest:
            return np.zeros(rows)
        # Ranking the maxima of a few disjoint runs gives a bound without sorting the row.
        runs = 4 * deepest
        maxima = self.probs[: classes // runs * runs].reshape(runs, -1, rows).max(axis=1)
        return np.partition(np.ascontiguousarray(maxima.T), runs - deepest, axis=1)[:, runs - deepest]


@dataclass(eq=False, repr=False)
class Candidates:
    """Pairs of a row and a class, for a formula to score. `p` is that class's probability in that row."""

    block: RowTerms
    row: Array
    label: Array
    p: Array
    ranked: bool = False

    @classmethod
    def at(cls, block: Block, labels: Array) -> "Candidates":
        rows = np.arange(len(labels))
        return cls(block, rows, labels, block.at(labels, rows).astype(np.float64))

    @classmethod
    def every(cls, block: Block) -> "Candidates":
        """All pairs, as arrays that broadcast to the block's shape. `p` keeps the file's precision."""
        classes, rows = block.probs.shape
        return cls(block, np.arange(rows), np.arange(classes)[:, None], block.probs)

    @classmethod
    def above(cls, block: Block, floor: Array, ranked: bool) -> "Candidates":
        """The pairs whose probability reaches `floor`; if `ranked`, ordered by row and then best first."""
        width = block.probs.shape[1]
        flat = np.flatnonzero(block.probs >= floor)
        label = flat // width
        row = flat - label * width
        p = block.probs.reshape(-1).take(flat) if block.probs.flags.c_contiguous else block.probs[label, row]
        if not ranked:
            return cls(block, row, label, p.astype(np.float64))
        return cls.in_rank_order(block, row, label, p)

    @classmethod
    def in_rank_order(cls, block: RowTerms, row: Array, label: Array, p: Array) -> "Candidates":
        # Ranking in float32 gives one order whatever the file's precision; ties go by class order.
        falling = ~p.astype(np.float32).view(np.uint32) & _TOP_BITS
        keys = np.sort(row << 47 | falling.astype(np.int64) << 16 | label)
        p = (~(keys >> 16).astype(np.uint32) & _TOP_BITS).view(np.float32)
        return cls(block, keys >> 47, keys & 0xFFFF, p.astype(np.float64), ranked=True)

    @lazy
    def before(self) -> Array:
        """How many classes of the row are ranked ahead."""
        assert self.ranked
        return positions_within_runs(self.row)

    @property
    def mass_before(self) -> Array:
        mass = (self.p * _MASS_UNIT).astype(np.int64)
        running = np.cumsum(mass) - mass
        return (running - running[np.arange(len(mass)) - self.before]) / _MASS_UNIT

    @property
    def u(self) -> Array | float:
        """The row's random draw; 0 for a deterministic score."""
        return 0.0 if self.block.draws is None else self.block.draws[self.row]

    @property
    def top(self) -> Array:
        return self.block.top[self.row]

    @property
    def best_other(self) -> Array:
        top = self.top
        return np.where(self.p == top, self.block.runner_up[self.row], top)

    def lowest_on_the_way(self, order: Array | None) -> Array:
        assert isinstance(self.block, Block)
        lowest = self.block.lowest_on_the_way(np.arange(len(self.block.probs)) if order is None else order)
        return lowest if self.p.ndim == 2 else lowest[self.label, self.row].astype(np.float64)


def least_probability(from_logits: bool) -> float:
    return 1e-300 if from_logits else _SMALLEST_PROBABILITY


def _log_probs(probs: Array, from_logits: bool) -> Array:
    return np.log(np.maximum(probs, least_probability(from_logits), dtype=np.float64))


def tempered(probs: Array, temperature: float, from_logits: bool) -> Array:
    logs = _log_probs(probs, from_logits)
    logs /= temperature
    return softmax(logs)


def fit_temperature(probs: Array, labels: Array, from_logits: bool) -> float:
    """The temperature between 0.05 and 50 with the least log-loss, which is convex in its inverse."""
    known = np.flatnonzero(labels >= 0)
    logs = _log_probs(probs[:, known], from_logits)
    true_total = logs[labels[known], np.arange(len(known))].sum()

    def past_the_best(temperature: float) -> bool:
        return bool(np.vdot(softmax(logs / temperature), logs) <= true_total)

    # Steps of 0.1% are fine enough, and bisecting them takes less time than importing SciPy's solvers.
    grid = np.geomspace(0.05, 50, 2**13)
    return round(float(grid[bisect_left(grid, True, hi=len(grid) - 1, key=past_the_best)]), 4)


def _prevalences(probs: Array) -> Array:
    """Mean probabilities, which estimate a rare class's share better than its few labels do."""
    return np.maximum(probs.mean(axis=1, dtype=np.float64), _SMALLEST_PROBABILITY)


def cluster_classes(scores: Array, labels: Array, classes: int, least_rows: int, clusters: int | None) -> Array:
    """A cluster for each class, by weighted k-means on score quantiles. Classes with few rows share the last one."""
    members = [scores[rows] for rows in rows_of_cells(np.where(labels < 0, classes, labels), classes)]
    described = [label for label, own in enumerate(members) if len(own) >= max(least_rows, 1)]
    assigned = np.zeros(classes, np.int64)
    if not described:
        return assigned
    points = np.array([np.quantile(members[label], _CLUSTER_QUANTILES) for label in described])
    weights = np.sqrt([len(members[label]) for label in described])
    nearest = _k_means(points, weights, min(clusters or round(len(described) ** 0.5), len(described)))
    used, nearest = np.unique(nearest, return_inverse=True)
    assigned[:] = len(used)
    assigned[described] = nearest
    return assigned


def _k_means(points: Array, weights: Array, count: int) -> Array:
    # Starting from evenly spaced points needs no random draw. SciPy's k-means takes no weights.
    by_level = np.argsort(points.mean(axis=1), kind="stable")
    centres = points[by_level[((np.arange(count) + 0.5) * len(points) / count).astype(int)]]
    nearest = np.full(len(points), -1)
    for _ in range(100):
        previous, nearest = nearest, np.argmin((centres**2).sum(axis=1) - 2 * points @ centres.T, axis=1)
        if (nearest == previous).all():
            break
        for cluster in np.unique(nearest):
            centres[cluster] = np.average(points[nearest == cluster], axis=0, weights=weights[nearest == cluster])
    return nearest


# The formulas


@dataclass(frozen=True, eq=False, repr=False)
class Settings:
    params: Mapping[str, ParamValue]
    learned: Mapping[str, Array]
    # The classes' places from the lowest class to the highest, if they do not stand so.
    order: Array | None = None

    def __getitem__(self, name: str) -> float:
        return float(self.params[name])


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SetMethod(Method):
    score: Callable[[Candidates, Settings], Array]
    # Only saves work: a probability below which no class can score within the limit. 0 is always right.
    floor: Callable[[Block, Array, Settings], Array] = lambda block, limit, settings: np.zeros(1)
    # Whether the score needs each class's rank within its row.
    ranked: bool = False
    # For a score that is a difference, the size of its terms, on which the slack for ties is based.
    slack_unit: float = 0.0
    # Whether the score is 1 - p, which is held as -p so that tiny probabilities stay apart.
    complement: bool = False
    # Whether the score is minus a probability, or a multiple of one.
    multiplies: bool = False
    # Whether the order of the classes means something. Only the user can know that, so `auto` never tries it.
    ordered: bool = False


def lac(c: Candidates, _: Settings) -> Array:
    return -c.p


def pas(c: Candidates, settings: Settings) -> Array:
    return -c.p / settings.learned["priors"][c.label]


def margin(c: Candidates, _: Settings) -> Array:
    return c.best_other - c.p


def aps(c: Candidates, _: Settings) -> Array:
    return c.mass_before + c.u * c.p


def raps(c: Candidates, settings: Settings) -> Array:
    return aps(c, settings) + settings["lambda"] * np.maximum(0, c.before + 1 - settings["k_reg"])


def saps(c: Candidates, settings: Settings) -> Array:
    top, u = c.top, c.u
    return np.where(c.before == 0, u * top, top + (c.before - 1 + u) * settings["lambda"])


def topk(c: Candidates, settings: Settings) -> Array:
    return c.before + (c.u if settings["randomized"] else 1.0)


def ordinal(c: Candidates, settings: Settings) -> Array:
    return -c.lowest_on_the_way(settings.order)


def _mass_floor(block: Block, limit: Array, _: Settings) -> Array:
    classes = len(block.probs)
    # A class can enter only if it and those behind it hold this much; at probability p they hold at most classes * p.
    needed = block.total * (1 - 1e-7 * (classes + 10)) - limit
    if classes < 128:
        return needed / classes
    # With many classes that is loose. Capping each at a trial floor bounds what those below the floor hold.
    trial = (np.clip(needed, 0, 1) / 24).astype(block.probs.dtype)
    return np.where(np.minimum(block.probs, trial).sum(axis=0) < 0.99 * needed, trial, needed / classes)


def _saps_floor(block: Block, limit: Array, settings: Settings) -> Array:
    return block.largest((limit - block.top) / settings["lambda"] + 2)


def _learn_priors(tuning: ClassRows) -> Learned:
    priors = _prevalences(tuning.probs) if tuning.count else np.ones(len(tuning.probs))
    return {"priors": priors.tolist()}


def for_pooled_classes(method: str) -> str:
    """In a class's own cell, pas gives the sets of lac. In a shared cell, it keeps them small."""
    return "pas" if method == "lac" else method


SET_METHODS = by_name(
    SetMethod(
        "lac",
        "1 - p; the smallest sets on average",
        paper="Sadinle, Lei and Wasserman (2019), Least Ambiguous Set-Valued Classifiers with Bounded Error Levels",
        score=lac,
        floor=lambda block, limit, settings: -limit,
        score_range=(0, 1),
        complement=True,
        multiplies=True,
    ),
    SetMethod(
        "aps",
        "mass ranked ahead; grows on hard rows",
        paper="Romano, Sesia and Candès (2020), Classification with Valid and Adaptive Coverage",
        params=(_RANDOMIZED,),
        variants=({"randomized": False},),
        score=aps,
        floor=_mass_floor,
        score_range=(0, 1),
        ranked=True,
    ),
    SetMethod(
        "raps",
        "aps with a cost for long sets",
        paper=_RAPS_PAPER,
        params=(_RANDOMIZED, Param("lambda", 0.01, least=1e-9), Param("k_reg", 1)),
        score=raps,
        floor=_mass_floor,
        ranked=True,
    ),
    SetMethod(
        "saps",
        "top probability, then rank alone",
        paper="Huang and others (2024), Conformal Prediction for Deep Classifier via Label Ranking",
        params=(_RANDOMIZED, Param("lambda", 0.2, least=1e-9)),
        score=saps,
        floor=_saps_floor,
        ranked=True,
    ),
    SetMethod(
        "margin",
        "gap to the best other class",
        paper="Aleksandrova and Chertov (2021), How Nonconformity Functions and Difficulty of Datasets Impact the "
        "Efficiency of Conformal Classifiers",
        score=margin,
        floor=lambda block, limit, settings: block.top - np.maximum(limit, 0),
        score_range=(-1, 1),
        slack_unit=1.0,
    ),
    SetMethod(
        "topk",
        "the same number of classes for every row",
        paper=_RAPS_PAPER,
        params=(Param("randomized", False),),
        score=topk,
        floor=lambda block, limit, settings: block.largest(limit + 1),
        ranked=True,
    ),
    SetMethod(
        "pas",
        "p over the class's prevalence; favours rare classes",
        paper="Ding, Fermanian and Salmon (2025), Conformal Prediction for Long-Tailed Classification",
        score=pas,
        floor=lambda block, limit, settings: -limit * settings.learned["priors"][:, None],
        learn=_learn_priors,
        multiplies=True,
    ),
    SetMethod(
        "ordinal",
        "sets with no gaps, for classes that have an order",
        paper="A variant of Lu, Angelopoulos and Pomerantz (2022), Improving Trustworthiness of AI Disease Severity "
        "Rating in Medical Imaging with Ordinal Conformal Prediction Sets",
        score=ordinal,
        floor=lambda block, limit, settings: -limit,
        score_range=(-1, 0),
        multiplies=True,
        ordered=True,
    ),
)


class Grid(NamedTuple):
    """Where a candidate finds its limit: cell = the row's first cell + the class's slot."""

    first_cells: Array | None
    slots: Array | None

    def cells(self, rows: Array | slice, labels: Any) -> Array | int:
        cells = 0 if self.first_cells is None else self.first_cells[rows]
        return cells if self.slots is None else cells + self.slots[labels]

    def loosest(self, table: Array, rows: slice, ranked: bool) -> Array:
        """The highest limit of each row, or of each class, shaped to broadcast over a block."""
        if self.slots is None:
            return table[:1] if self.first_cells is None else table[self.first_cells[rows]]
        by_slot = table.reshape(-1, int(self.slots.max()) + 1)
        by_slot = by_slot[:1] if self.first_cells is None else by_slot[self.first_cells[rows] // by_slot.shape[1]]
        # A ranked score needs every class ahead of a candidate, so its floor cannot vary by class.
        return by_slot.max(axis=1) if ranked else by_slot.T[self.slots]


def _blocks(method: SetMethod, probs: Array, draws: Array | None) -> Iterator[tuple[slice, Block]]:
    # Among few classes nearly every pair is a candidate, and ranking one takes some hundred bytes.
    crowded = method.ranked and len(probs) <= FEW_CLASSES
    step = min(BLOCK_ROWS, max(256, (_RANKED_CELLS if crowded else _BLOCK_CELLS) // len(probs)))
    for start in range(0, probs.shape[1], step):
        rows = slice(start, start + step)
        of_block = np.ascontiguousarray(probs[:, rows]) if crowded else probs[:, rows]
        yield rows, Block(of_block, None if draws is None else draws[rows])


def _candidates(method: SetMethod, block: Block, floor: Array) -> Candidates:
    # Lowered so that values which are equal in float32 enter together.
    floor = np.minimum(floor, 2.0) * (1 - SLACK) - (1e-44 if method.ranked else 0)
    return Candidates.above(block, rounded_down(floor, block.probs.dtype), method.ranked)


def true_scores(method: SetMethod, settings: Settings, probs: Array, draws: Array | None, labels: Array) -> Array:
    """Each row's score for its true class; infinite where that class has no column (a negative label)."""
    scores = np.empty(len(labels))
    for rows, block in _blocks(method, probs, draws):
        known = np.maximum(labels[rows], 0)
        truth = Candidates.at(block, known)
        if method.ranked:
            ahead = _candidates(method, block, truth.p)
            scores[rows] = method.score(ahead, settings)[ahead.label == known[ahead.row]]
        else:
            scores[rows] = method.score(truth, settings)
    scores[labels < 0] = np.inf
    return scores


def all_scores(method: SetMethod, settings: Settings, probs: Array, draws: Array | None) -> Array:
    scores = np.empty(probs.shape)
    for rows, block in _blocks(method, probs, draws):
        if method.ranked:
            every = _candidates(method, block, np.zeros(1))
            scores[every.label, every.row + rows.start] = method.score(every, settings)
        else:
            scores[:, rows] = method.score(Candidates.every(block), settings)
    return scores


def prediction_sets(
    method: SetMethod, settings: Settings, probs: Array, draws: Array | None, grid: Grid, limits: Limits
) -> Sets:
    few_classes = len(probs) <= FEW_CLASSES
    if (few_classes or probs.size <= _FEW_PAIRS) and limits.fixed and not method.ranked:
        return Sets.of_marks(_every_pair(method, settings, probs, draws, grid, limits))
    pairs = _pairs_inside(method, settings, probs, draws, grid, limits)
    if few_classes:
        marks = np.zeros(probs.shape, bool)
        for rows, near, inside in pairs:
            marks.reshape(-1)[near.label * len(marks[0]) + (near.row + rows.start)] = inside
        return SmallSets(marks)
    sizes = np.empty(probs.shape[1], np.int64)
    members = [np.empty(0, np.int32)]
    for rows, near, inside in pairs:
        # A row and a class pack into one key, so that one sort puts the members in order.
        keys = np.sort((near.row << 16 | near.label).astype(np.uint32)[inside])
        sizes[rows] = np.bincount(keys >> 16, minlength=len(sizes[rows]))
        members.append((keys & 0xFFFF).view(np.int32))
    return Sets(sizes, np.concatenate(members))


def _comparable_limits(limits: Array, slack_unit: float, dtype: np.dtype[np.floating]) -> Array:
    return rounded_down(with_tie_slack(limits, slack_unit), dtype)


def _every_pair(
    method: SetMethod, settings: Settings, probs: Array, draws: Array | None, grid: Grid, limits: Limits
) -> Array:
    """Marks of shape (classes, rows). With few classes or rows, scoring every pair is faster than picking some out."""
    marks = np.empty_like(probs, bool)
    for rows, block in _blocks(method, probs, draws):
        scores = method.score(Candidates.every(block), settings)
        table = limits.derived(_comparable_limits, method.slack_unit, scores.dtype)
        np.less_equal(scores, table[grid.cells(rows, _EVERY_CLASS)], out=marks[:, rows])
    return marks


def _pairs_inside(
    method: SetMethod, settings: Settings, probs: Array, draws: Array | None, grid: Grid, limits: Limits
) -> Iterator[tuple[slice, Candidates, Array]]:
    """For each block: its rows, the pairs that reach the method's floor, and which of those are in the set."""
    loosest = limits.derived(with_tie_slack, method.slack_unit)
    for rows, block in _blocks(method, probs, draws):
        floor = method.floor(block, grid.loosest(loosest, rows, method.ranked), settings)
        near = _candidates(method, block, floor)
        row = near.row + rows.start if rows.start else near.row
        yield rows, near, within_limits(method, method.score(near, settings), limits, grid.cells(row, near.label), row)


def within_limits(method: SetMethod, scores: Array, limits: Limits, cells: Array | int, rows: Array) -> Array:
    """For each score, with its cell and its row."""
    if limits.fixed:
        limit = limits.derived(with_tie_slack, method.slack_unit)[cells]
    else:
        limit = with_tie_slack(limits.at(cells, rows), method.slack_unit)
    return scores <= rounded_down(limit, scores.dtype)
