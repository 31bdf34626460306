"""Risk control in SQL: each item's score against its cell's cut."""

from collections.abc import Iterator

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.ties import lowest_twin
from conformal_cli.kinds.level_columns import KEEP
from conformal_cli.kinds.sql.classes import ClassForm
from conformal_cli.queries.terms import Term


class RiskForm(ClassForm):
    methods = ("recall", "precision", "claims")
    independent = True

    def columns(self) -> Iterator[tuple[str, Term]]:
        for alpha, suffix in self.levels:
            kept = self._kept(alpha)
            if self.layout.example is None:
                yield from self.set_columns(kept, suffix)
            if self.layout.positive is not None:
                yield KEEP + suffix, kept[0]

    def _kept(self, alpha: float) -> list[Term]:
        def keeps(scores: Array) -> Array:
            return self.fitted.region(self.rows(scores), alpha)

        kept = self.passing(keeps)
        # A cut with no slack also keeps its own float32 in another spelling, though not what lies between the two.
        limits = self.fitted.tables[alpha][None][self.first_cells]
        twins = np.array([[lowest_twin(limit) for limit in limits.tolist()]])
        is_lone = (keeps(twins) & (twins < limits) & ~keeps(np.nextafter(twins, np.inf)))[0]
        if self.layout.logits or not is_lone.any():
            return kept
        twin = self.of_group("twin", np.where(is_lone, twins[0], np.inf))
        return [reaches | score.equals(twin) for reaches, score in zip(kept, self.stored, strict=True)]


FORM = RiskForm
