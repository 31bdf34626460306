"""Truths that no threshold can cover: one that is not listed, or a label with no score. Each is a miss."""

import math
from dataclasses import dataclass

from conformal_cli.core.calibrators import Limit, rank_for_plausible_share, reaching_rank
from conformal_cli.core.ranks import conformal_rank, exact
from conformal_cli.errors import DataError, abridged
from conformal_cli.io.scan import Run
from conformal_cli.kinds.cells import describe
from conformal_cli.kinds.level_columns import percent
from conformal_cli.kinds.promise import Calibrating
from conformal_cli.schema.calibration import Calibration, Entry

# The levels that advice may name: tenths of a percent, and from 2% whole ones.
_LEVELS = [step / 1000 for step in (*range(1, 20), *range(20, 1000, 10))]
# Limits that rest on no one rank cannot allow for a lucky sample, so only this part of alpha may be out of reach.
_NEGLIGIBLE = 0.1

WHOLE_LIST = "their whole list, for which nothing is promised"


@dataclass(frozen=True)
class Reach:
    """How one kind speaks of such truths. `problem` has a {count} and a {share} to fill in."""

    problem: str
    remedy: str
    from_lists: bool

    def review(self, calibrating: Calibrating, run: Run) -> None:
        """Refuse them where they use up alpha, or leave no cell a limit. Other cells may just lack the rows to tell."""
        threshold, delta = calibrating.fitted.threshold, calibrating.delta
        failed: list[tuple[Entry, Limit]] = []
        is_refused = False
        for alpha in threshold.alphas:
            entries = [entry for entry in threshold.thresholds if entry.alpha == alpha]
            level = list(zip(entries, (fit.limits[alpha, None] for fit in calibrating.fits), strict=True))
            self._refuse_without_ranks(calibrating, level)
            has_a_limit = any(math.isfinite(entry.threshold) for entry in entries)
            for entry, limit in level:
                if not limit.out_of_reach or math.isfinite(limit.value):
                    continue
                if (usual := conformal_rank(limit.n, exact(alpha), delta)) <= limit.n:
                    failed.append((entry, limit))
                    is_refused |= not has_a_limit or usual > limit.n - limit.out_of_reach
        if is_refused:
            raise DataError(f"{calibrating.name}: {self._explanation(failed, delta)}")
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

    def _refuse_without_ranks(self, calibrating: Calibrating, level: list[tuple[Entry, Limit]]) -> None:
        threshold = calibrating.fitted.threshold
        given = {"--each": threshold.each, "--weight": threshold.columns.weight, "--half-life": threshold.half_life}
        for flag in filter(given.get, given):
            for entry, limit in level:
                if limit.out_of_reach > _NEGLIGIBLE * entry.alpha * limit.n:
                    raise DataError(
                        f"{calibrating.name}: {self._problem(entry, limit)}, and {flag} has no guarantee with so "
                        f"many. {self.remedy}, or leave {flag} out"
                    )

    def _problem(self, entry: Entry, limit: Limit) -> str:
        count = f"{round(limit.out_of_reach, 1):,.10g} of {limit.n:,}"
        where = f" for {describe(entry)}" if entry.group or entry.pooled else ""
        return self.problem.format(count=count, share=f"{limit.out_of_reach / limit.n:.1%}") + where


def counts_as_miss(what: str, threshold: Calibration, units: str) -> str:
    claim = f"{what} counts as a miss"
    if threshold.columns.by:
        claim += f", so nothing is promised for a group with too few calibration {units}"
    return f"{claim}."


def assumption_on_lists(threshold: Calibration) -> str | None:
    """Where even lists that always held the truth in calibration do not show that they will hold it often enough."""
    cells = {(entry.n, entry.alpha) for entry in threshold.thresholds if math.isfinite(entry.threshold)}
    delta = threshold.delta and threshold.delta * len(threshold.alphas) / len(threshold.thresholds)
    if all(rank_for_plausible_share(n, 0, exact(alpha), delta) <= n for n, alpha in cells):
        return None
    return "So small a calibration cannot show how rare that is, so this assumes that it never happens."
