"""How one kind of prediction is measured against the truth: what is summed for a row, and the figures of the sums."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np

from conformal_cli import limits
from conformal_cli.columns.finder import Finder
from conformal_cli.columns.rows import Labels, RowReader
from conformal_cli.core import Array, Side
from conformal_cli.core.rows import Rows
from conformal_cli.errors import DataError
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.cells import group_order
from conformal_cli.kinds.figures import Figures, records, share
from conformal_cli.kinds.fitted import Fitted
from conformal_cli.kinds.gate import Test, gate
from conformal_cli.kinds.level_columns import LevelColumns
from conformal_cli.kinds.sums import ExampleCounts, Outcome, Sums, by_number, whole
from conformal_cli.schema.calibration import Calibration
from conformal_cli.values.keys import Categories

Slice: TypeAlias = dict[str, Any]
# The report's dimensions, such as "groups", each with the slice of every row.
Slices: TypeAlias = dict[str, Categories]
_MOST_SLICES = {"periods": limits.PERIODS, "series": limits.SERIES}
_MANY_KEYS = 4096


@dataclass
class Totals:
    """`tables[level, dimension]` are Sums, or ExampleCounts for a long table."""

    tables: dict[tuple[int, str], Any] = field(default_factory=dict)
    members: set[str] = field(default_factory=set)
    unknown_labels: Counter[str] = field(default_factory=Counter)
    # The keys of the rows, a chunk at a time, if the gate needs to know that none repeats.
    ids: list[Array | range] = field(default_factory=list)

    # While a chunk is added: the example of each of its rows, if they have any.
    row_examples: Array | None = None
    # What a kind's own review needs to know of each chunk.
    notes: list[Any] = field(default_factory=list)
    # Sums wait until they have as many keys as their table, so that adding them takes time in proportion to them.
    _waiting: dict[tuple[int, str], list[Sums]] = field(default_factory=dict)
    _waiting_keys: Counter[tuple[int, str]] = field(default_factory=Counter)

    def __add__(self, other: "Totals") -> "Totals":
        for key, table in other.settled().tables.items():
            if key not in self.tables:
                self.tables[key] = table
            elif isinstance(table, Sums) and len(self.tables[key].keys) > _MANY_KEYS:
                self._waiting.setdefault(key, []).append(table)
                self._waiting_keys[key] += len(table.keys)
            else:
                self.tables[key] += table
            if self._waiting_keys[key] >= len(self.tables[key].keys):
                self._settle(key)
            _refuse_too_many(key[1], len(self.tables[key].keys))
        self.members |= other.members
        self.ids += other.ids
        self.notes += other.notes
        self.unknown_labels.update(other.unknown_labels)
        return self

    def settled(self) -> "Totals":
        for key in list(self._waiting):
            self._settle(key)
        for (_, dimension), table in self.tables.items():
            _refuse_too_many(dimension, len(table.keys))
        return self

    def _settle(self, key: tuple[int, str]) -> None:
        if waiting := self._waiting.pop(key, None):
            self.tables[key] += Sums.stacked(waiting)
        self._waiting_keys[key] = 0


def _refuse_too_many(dimension: str, count: int) -> None:
    most = _MOST_SLICES.get(dimension, limits.CELLS)
    if count > most:
        raise DataError(
            f"the report would have more than {most:,} {dimension}, which is the limit. If a column is an id, "
            "choose a coarser --by, --every or --label; COL:N cuts numbers into N bins"
        )


class Shown(NamedTuple):
    """A column of the report's table."""

    title: str
    figure: str
    style: Literal["count", "share", "number", "interval"]


class Sketch(NamedTuple):
    """True values in a row, each with its interval."""

    title: str
    names: list[str]
    values: Array
    lower: Array
    upper: Array


@dataclass(frozen=True)
class Measured:
    """What a report is on: the `written` columns of `predict`, or else raw scores for `fitted` to predict from."""

    reader: RowReader
    written: list[LevelColumns]
    fitted: Fitted | None
    # Whether --check needs the sums of each calibrated cell.
    gated: bool = False

    @property
    def alphas(self) -> list[float | None]:
        if self.written or self.fitted is None:
            return [level.alpha for level in self.written]
        return list(self.fitted.alphas)


class Measure(ABC):
    """Holds nothing of the source, so that it can be sent to another machine."""

    # The report's `kind`, and the figure that the promise is about.
    kind: str
    controlled = "coverage"
    labels: ClassVar[Labels] = "optional"
    # Whether results have a size for --max-size to limit.
    sized: ClassVar[bool] = True
    has_each: ClassVar[bool] = False
    # Whether --time alone asks for a table by day.
    shows_periods: ClassVar[bool] = True

    def __init__(self, finder: Finder, measured: Measured) -> None:
        self.measured, self.reader = measured, measured.reader
        self.written, self.fitted = measured.written, measured.fitted
        self.threshold = measured.fitted.threshold if measured.fitted else None

    def request(self) -> Request:
        """The columns that `add` reads."""
        names = [name for level in self.written for name in level.columns]
        numeric = [name for level in self.written for name in level.numeric_columns]
        return Request(names, numeric, set(names) - set(numeric))

    def take_first_pass(self, source: Source, run: Run) -> None:
        """For a task that needs one before it can predict from raw scores."""
        return

    def predicted(self, rows: Rows) -> Sequence[Any]:
        """The `regions` that `add` gets for raw scores."""
        assert self.fitted is not None
        return self.fitted.predict(rows)

    @abstractmethod
    def add(self, chunk: Chunk, rows: Rows, regions: Sequence[Any] | None, slices: Slices, totals: Totals) -> None:
        """Add a chunk to the totals. With no `regions`, they are read from the written columns."""

    def gate_cells(self, rows: Rows, labels: Array | None = None) -> Slices:
        if not self.measured.gated or self.fitted is None:
            return {}
        return {"cells": by_number(self.fitted.cells.of_truth(rows.first_cells, labels, rows.count))}

    def finish(self, source: Source, by: Mapping[str, Sequence[float] | None], totals: Totals) -> dict[str, int]:
        """After the pass. Returns more counts for the report's `truth`."""
        return {}

    def as_sums(self, table: Any) -> Sums:
        assert isinstance(table, Sums)
        return table

    def covered(self, sums: Sums) -> tuple[Array, Array]:
        """How many rows are covered, and out of how many."""
        return sums.count("labelled", "covered"), sums.count("labelled")

    @abstractmethod
    def own_figures(self, sums: Sums) -> Figures: ...

    def figures(self, sums: Sums) -> Figures:
        rows = sums.count()
        covered, judged = self.covered(sums)
        common = {"rows": rows, "unlabelled": rows - sums.count("labelled"), "covered": covered}
        return common | share("coverage", covered, judged) | self.own_figures(sums)

    def slices(self, sums: Sums | None) -> list[tuple[str, Slice]]:
        """Each slice's key and figures, in the order that they are shown."""
        if sums is None:
            return []
        pairs = zip(sums.keys.to_pylist(), records(self.figures(sums)), strict=True)
        return sorted(pairs, key=lambda pair: group_order(pair[0]))

    def complete_level(self, level: dict[str, Any], tables: dict[str, Sums]) -> None:
        """Add the slices that only this kind has."""
        return

    def heading(self, tally: Counter[str]) -> dict[str, Any]:
        """Keys of the report that this kind adds or overrules."""
        return {}

    def has_target(self, tally: Counter[str]) -> bool:
        return True

    def review(self, content: dict[str, Any], totals: Totals, name: str, run: Run) -> None:
        """Refuse labels that do not fit the predictions, and warn of what the figures leave out."""
        return

    def sketches(self, source: Source, level: dict[str, Any], run: Run) -> list[Sketch]:
        """For the HTML, from a pass of their own."""
        return []

    # The gate

    @staticmethod
    def why_no_gate(threshold: Calibration) -> str | None:
        if threshold.adapted:
            return "the threshold adapts, so no one rank stands behind it"
        if threshold.columns.weight is not None or threshold.half_life is not None:
            return "the threshold is weighted, so its coverage follows no known distribution"
        return None

    def gate_counts(self, sums: Sums, side: Side | None) -> tuple[Array, Array]:
        """As `covered`, for the promise of one side."""
        return self.covered(sums)

    def verdict(self, tests: list[Test], whole: Sums, level: float, name: str, tally: Counter[str]) -> dict[str, Any]:
        return gate(tests, level)

    @staticmethod
    @abstractmethod
    def table(report: dict[str, Any], overall: Slice) -> list[Shown]: ...


def coverage_columns(report: dict[str, Any], overall: Slice, title: str, *before: Shown) -> list[Shown]:
    """The columns that every table has after its count of rows, once there are labels."""
    if overall["rows"] == overall["unlabelled"]:
        return []
    unlabelled = [Shown("unlabelled", "unlabelled", "count")] if overall["unlabelled"] else []
    figure = report["controlled"]
    return [*unlabelled, *before, Shown(title, figure, "share"), Shown("95% interval", figure, "interval")]


def add_sums(totals: Totals, level: int, outcome: Outcome, slices: Slices) -> None:
    totals.tables |= {(level, name): outcome.summed(categories) for name, categories in slices.items()}
    if totals.row_examples is None or "covered" not in outcome.flags:
        return
    counts = np.stack([outcome.flags["labelled"], outcome.flags["labelled"] & outcome.flags["covered"]]).view(np.int8)
    for name, categories in (slices | {"overall": whole(len(totals.row_examples))}).items():
        if name != "sizes":
            totals.tables[level, by_example(name)] = ExampleCounts.of(totals.row_examples, counts, categories)


def by_example(dimension: str) -> str:
    """The name under which a dimension's rows are counted for each example."""
    return f"examples of {dimension}"


def example_sums(table: ExampleCounts, overall: ExampleCounts) -> Sums:
    """Each example weighs 1, which its labelled rows share among the slices that they are in."""
    parts, wholes = table.reduced(), overall.reduced()
    order = np.argsort(wholes.examples[0])
    sizes = wholes.counts[0][0][order[np.searchsorted(wholes.examples[0], parts.examples[0], sorter=order)]]
    labelled, covered = parts.counts[0]
    weights = labelled / np.maximum(sizes, 1)
    shares = covered / np.maximum(labelled, 1)
    amounts = {"weight": weights, "share": weights * shares, "squares": weights * shares**2}
    return Outcome({"labelled": labelled > 0}, amounts).summed(parts.slices[0])
