"""What one kind of prediction promises, in words, and the look that it takes at a finished calibration."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from conformal_cli.core import Array
from conformal_cli.core.calibrators import CellFit
from conformal_cli.core.evidence import coverage_range, rows_for_steady_coverage
from conformal_cli.core.ranks import exact, rows_needed
from conformal_cli.errors import DataError, abridged, listed
from conformal_cli.io.scan import Run
from conformal_cli.kinds.cells import describe, promised_values
from conformal_cli.kinds.fitted import Fitted
from conformal_cli.kinds.level_columns import percent
from conformal_cli.kinds.scored import Scored
from conformal_cli.kinds.task import Task
from conformal_cli.schema.calibration import Calibration, Entry


@dataclass(frozen=True)
class Calibrating:
    """A finished calibration, with what it was made from. `delta` is each cell's share."""

    name: str
    fitted: Fitted
    fits: Sequence[CellFit]
    scored: Scored
    row_cells: Array
    delta: float | None
    has_truth_file: bool


class Promise(ABC):
    # What is promised only on average, where there are no cells: "not for each ...".
    averaged_over = "group or row"
    # What the rows of an unseen group get, and a sentence for those of a cell with too few rows.
    unseen_effect = "nothing kept or flagged"
    starved_effect = "Nothing is kept or flagged there"
    units = "rows"

    def __init__(self, task: Task[Any, Any]) -> None:
        self.task, self.recipe = task, task.recipe
        if self.recipe.columns.example is not None and not task.rows_are_items:
            self.units = "examples"

    @abstractmethod
    def claim(self, levels: str, bound: str) -> str:
        """The sentence's opening. `levels` is such as "90%"; `bound` is "at least" or, when adapting, "about"."""

    def sentences(self, levels: str, population: str) -> Sequence[str | None] | None:
        """The promise and its assumption, for a kind that cannot rest on exchangeable rows."""
        return None

    def further_claim(self, threshold: Calibration, adapting: bool) -> str | None:
        return None

    def hints(self, calibrating: Calibrating) -> list[str]:
        """Options that would suit these rows, for the summary."""
        return []

    def widening(self) -> list[dict[str, Any]]:
        """For `inspect`: the features that widen the result."""
        return []

    def summary(self, threshold: Calibration) -> list[str]:
        """Sentences for the summary of `calibrate`: by default, how far coverage may wander with so many rows."""
        alpha = threshold.alphas[0]
        ranked = [entry for entry in threshold.thresholds if entry.alpha == alpha and 0 < (entry.rank or 0) <= entry.n]
        if not ranked or threshold.adapted:
            return []
        cell = min(ranked, key=lambda entry: entry.n)
        sides = len(self.task.sides)
        # The misses of two sides add up.
        low, high = coverage_range(cell.n, cell.n + 1 - sides * (cell.n + 1 - (cell.rank or 0)))
        where = " in the smallest cell" if len(ranked) > sides else ""
        sentence = f"With {cell.n:,} {self.units}{where}, 9 in 10 calibrations cover between {low:.1%} and {high:.1%}."
        if threshold.delta is None and cell.n < (enough := rows_for_steady_coverage(exact(alpha))):
            sentence += f" {enough:,} would hold that within a point of {percent(alpha)}%."
        return [sentence]

    def review(self, calibrating: Calibrating, run: Run) -> int | None:
        """Refuse a calibration that is of no use, and warn of what will surprise.

        Returns how many of its rows the loosest level covers, where that helps `report` to know them again.
        """
        self.check_enough_rows(calibrating, run)
        return None

    def check_enough_rows(self, calibrating: Calibrating, run: Run) -> None:
        """Cells with no usable limit get a warning; a level that has no other is an error."""
        threshold = calibrating.fitted.threshold
        for alpha in threshold.alphas:
            level = [entry for entry in threshold.thresholds if entry.alpha == alpha]
            starved = [entry for entry in level if entry.threshold == self.task.unseen_limit]
            needed = rows_needed(exact(alpha) / len(self.task.sides), calibrating.delta)
            need = self._need(needed, alpha)
            if len(starved) == len(level):
                raise DataError(f"{calibrating.name}: {self._why_starved(threshold, level, needed, need)}")
            if cells := self._worth_naming(calibrating, level, starved, needed):
                remedy = ". --pool-rare lets them share one threshold" if self._could_pool else ""
                run.warn(
                    f"{need} in each cell; with too few, the threshold is infinite for {abridged(cells)}. "
                    f"{self.starved_effect}{remedy}"
                )

    def _worth_naming(
        self, calibrating: Calibrating, level: list[Entry], starved: list[Entry], needed: int
    ) -> list[str]:
        if self.recipe.each:
            rows = [(value, sum(entry.n for entry in entries)) for value, entries in promised_values(level)]
            small = [f"{describe(value)} ({count:,})" for value, count in rows if count < needed]
            # A combination that no row has may be one that cannot occur.
            return small or [f"{describe(entry)} ({entry.n:,})" for entry in starved if entry.n]
        cells = calibrating.fitted.cells
        nothing_pooled = len(cells.calibrated) == cells.known + 1
        unused = [entry for entry in starved if entry.pooled and not entry.n and nothing_pooled]
        weighted = self.recipe.columns.weight is not None or self.recipe.half_life is not None
        # With enough rows and no weights, the cause is truths out of reach, which have their own warning.
        too_small = [entry for entry in starved if weighted or entry.n < needed]
        return [f"{describe(entry)} ({entry.n:,})" for entry in too_small if entry not in unused]

    @property
    def _could_pool(self) -> bool:
        from conformal_cli.kinds.table import takes

        recipe = self.recipe
        in_the_way = recipe.pool_rare or recipe.each or recipe.clusters or recipe.columns.example
        return takes(recipe, "--pool-rare") and not in_the_way

    def _need(self, needed: int, alpha: float) -> str:
        need = f"{needed:,} {self.units} are needed at alpha {alpha:g}"
        if len(self.task.sides) == 2:
            need += f" (each side uses {alpha / 2:g})"
        if self.recipe.delta:
            need += f" and delta {self.recipe.delta:g}"
        return need

    def _why_starved(self, threshold: Calibration, level: list[Entry], needed: int, need: str) -> str:
        most = max(entry.n for entry in level)
        if most >= needed:
            return (
                f"the weights leave too few effective rows for a finite threshold ({need}). Lengthen --half-life, "
                "even out --weight, or raise --alpha"
            )
        size = f"{len(level):,} cells of at most {most:,}"
        several_cells = len(level) > len(self.task.sides)
        if several_cells and threshold.columns.by:
            advice = "If it is an id, group by something coarser; COL:N makes N bins"
            return f"{need} in a cell, but --by {listed(threshold.columns.by)} makes {size}. {advice}"
        if several_cells:
            return f"{need} in a cell, but there are {size}. Try --clustered"
        tuning = threshold.provenance.tuning_rows
        aside = f" after {tuning:,} were set aside for tuning" if tuning else ""
        return f"{need}, but there are {most:,}{aside}. Add {self.units}, or raise --alpha"
