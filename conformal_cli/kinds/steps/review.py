"""Refusing a calibration that is of no use, and warning of cells that will surprise."""

import math
from dataclasses import dataclass

from conformal_cli.core.calibrators import Limit, reaching_rank
from conformal_cli.core.ranks import conformal_rank, exact, rows_needed
from conformal_cli.errors import DataError, abridged, listed
from conformal_cli.io.scan import Run
from conformal_cli.kinds.cells import Cells, describe, promised_values
from conformal_cli.kinds.level_columns import percent
from conformal_cli.kinds.steps.fitting import Fit
from conformal_cli.kinds.table import takes
from conformal_cli.schema.calibration import Calibration, Entry

# The levels that advice may name: tenths of a percent, and from 2% whole ones.
_LEVELS = [step / 1000 for step in (*range(1, 20), *range(20, 1000, 10))]
# Limits that rest on no one rank cannot allow for a lucky sample, so only this part of alpha may be out of reach.
_NEGLIGIBLE = 0.1


def require_enough_rows(fit: Fit, units: str, effect: str, run: Run, no_limit: float = math.inf) -> None:
    """Cells that got `no_limit` are named with its `effect`. A level that has no other cell is an error."""
    threshold = fit.threshold
    in_the_way = threshold.pool_rare or threshold.each or threshold.clusters or threshold.columns.example
    remedy = ". --pool-rare lets them share one threshold" if takes(threshold, "--pool-rare") and not in_the_way else ""
    for alpha in threshold.alphas:
        level = [entry for entry in threshold.thresholds if entry.alpha == alpha]
        unlimited = [entry for entry in level if entry.threshold == no_limit]
        needed = rows_needed(exact(alpha) / len(fit.sides), fit.delta)
        need = f"{needed:,} {units} are needed at alpha {alpha:g}"
        if len(fit.sides) == 2:
            need += f" (each side uses {alpha / 2:g})"
        if threshold.delta:
            need += f" and delta {threshold.delta:g}"
        if len(unlimited) == len(level):
            raise DataError(f"{fit.scored.name}: {_why_too_few(fit, level, needed, need, units)}")
        if cells := _cells_worth_naming(threshold, level, unlimited, needed):
            run.warn(
                f"{need} in each cell; with too few, the threshold is infinite for {abridged(cells)}. {effect}{remedy}"
            )


def _cells_worth_naming(threshold: Calibration, level: list[Entry], unlimited: list[Entry], needed: int) -> list[str]:
    if threshold.each:
        rows = [(value, sum(entry.n for entry in entries)) for value, entries in promised_values(level)]
        small = [f"{describe(value)} ({count:,})" for value, count in rows if count < needed]
        # A combination that no row has may be one that cannot occur.
        return small or [f"{describe(entry)} ({entry.n:,})" for entry in unlimited if entry.n]
    unused = [entry for entry in unlimited if entry.pooled and not entry.n and _nothing_is_pooled(threshold)]
    weighted = threshold.columns.weight is not None or threshold.half_life is not None
    # With enough rows and no weights, the cause is truths out of reach, which have their own warning.
    too_small = [entry for entry in unlimited if weighted or entry.n < needed]
    return [f"{describe(entry)} ({entry.n:,})" for entry in too_small if entry not in unused]


def _nothing_is_pooled(threshold: Calibration) -> bool:
    cells = Cells.of(threshold)
    return len(cells.calibrated) == cells.known + 1


def _why_too_few(fit: Fit, level: list[Entry], needed: int, need: str, units: str) -> str:
    most = max(entry.n for entry in level)
    if most >= needed:
        return (
            f"the weights leave too few effective rows for a finite threshold ({need}). Lengthen --half-life, "
            "even out --weight, or raise --alpha"
        )
    size = f"{len(level):,} cells of at most {most:,}"
    several_cells = len(level) > len(fit.sides)
    if several_cells and (by := fit.threshold.columns.by):
        advice = "If it is an id, group by something coarser; COL:N makes N bins"
        return f"{need} in a cell, but --by {listed(by)} makes {size}. {advice}"
    if several_cells:
        return f"{need} in a cell, but there are {size}. Try --clustered"
    aside = f" after {fit.tuning_rows:,} were set aside for tuning" if fit.tuning_rows else ""
    return f"{need}, but there are {most:,}{aside}. Add {units}, or raise --alpha"


@dataclass(frozen=True)
class OutOfReach:
    """How a kind speaks of truths that no limit can cover. `problem` has a {count} and a {share} to fill in."""

    problem: str
    remedy: str
    from_lists: bool

    def review(self, fit: Fit, run: Run) -> None:
        """Refuse them where they use up alpha, or leave no cell a limit. Other cells may just lack the rows to tell."""
        threshold, delta = fit.threshold, fit.delta
        failed: list[tuple[Entry, Limit]] = []
        is_refused = False
        for alpha in threshold.alphas:
            entries = [entry for entry in threshold.thresholds if entry.alpha == alpha]
            level = list(zip(entries, (cell.limits[alpha, None] for cell in fit.cell_fits), strict=True))
            self._refuse_without_ranks(fit, level)
            has_a_limit = any(math.isfinite(entry.threshold) for entry in entries)
            for entry, limit in level:
                if not limit.out_of_reach or math.isfinite(limit.value):
                    continue
                if (usual := conformal_rank(limit.n, exact(alpha), delta)) <= limit.n:
                    failed.append((entry, limit))
                    is_refused |= not has_a_limit or usual > limit.n - limit.out_of_reach
        if is_refused:
            raise DataError(f"{fit.scored.name}: {self._explanation(failed, delta)}")
        if failed:
            groups = abridged(list(dict.fromkeys(describe(entry) for entry, _ in failed)))
            run.warn(f"everything is kept, and nothing promised, for {groups}: {self._explanation(failed, delta)}")

    def _explanation(self, failed: list[tuple[Entry, Limit]], delta: float | None) -> str:
        def is_reached(alpha: float) -> bool:
            return all(
                reaching_rank(limit.n, limit.out_of_reach, exact(alpha), delta, self.from_lists) <= limit.n
                for _, limit in failed
            )

        entry, limit = max(failed, key=lambda pair: (pair[1].out_of_reach / pair[1].n, -pair[0].alpha))
        remedy = self.remedy
        if (reachable := next(filter(is_reached, _LEVELS), None)) is not None:
            remedy += f", or pass --alpha {reachable:g}"
        return f"{self._problem(entry, limit)}, so no threshold is sure to reach {percent(entry.alpha)}%. {remedy}"

    def _refuse_without_ranks(self, fit: Fit, level: list[tuple[Entry, Limit]]) -> None:
        threshold = fit.threshold
        given = {"--each": threshold.each, "--weight": threshold.columns.weight, "--half-life": threshold.half_life}
        for flag in filter(given.get, given):
            for entry, limit in level:
                if limit.out_of_reach > _NEGLIGIBLE * entry.alpha * limit.n:
                    raise DataError(
                        f"{fit.scored.name}: {self._problem(entry, limit)}, and {flag} has no guarantee with so "
                        f"many. {self.remedy}, or leave {flag} out"
                    )

    def _problem(self, entry: Entry, limit: Limit) -> str:
        count = f"{round(limit.out_of_reach, 1):,.10g} of {limit.n:,}"
        where = f" for {describe(entry)}" if entry.group or entry.pooled else ""
        return self.problem.format(count=count, share=f"{limit.out_of_reach / limit.n:.1%}") + where
