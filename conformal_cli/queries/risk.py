"""Risk control in SQL: each item's score against its cell's cut."""

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.ties import lowest_twin
from conformal_cli.kinds.level_columns import KEEP
from conformal_cli.kinds.predictor import SplitPredictor
from conformal_cli.kinds.risk.scoring import RiskScoring
from conformal_cli.queries.form import CLASS_KEYS, Added, ClassTerms, Sql, Translation
from conformal_cli.queries.terms import Term


def _added(translation: Translation) -> Added:
    terms, layout = ClassTerms(translation, independent=True), translation.layout
    columns: dict[str, Term] = {}
    for alpha, suffix in translation.levels:
        kept = _kept(terms, translation.fitted, alpha)
        if layout.example is None:
            columns.update(terms.set_columns(kept, suffix))
        if layout.positive is not None:
            columns[KEEP + suffix] = kept[0]
    # In a long table, an item's score is what a reader of `keep` wants to see.
    return Added(columns, terms.dropped if layout.example is None else ())


def _kept(terms: ClassTerms, predictor: SplitPredictor[RiskScoring], alpha: float) -> list[Term]:
    def keeps(scores: Array) -> Array:
        return predictor.region(terms.rows(scores), alpha)

    kept = terms.passing(keeps)
    # A cut with no slack also keeps its own float32 in another spelling, though not what lies between the two.
    limits = predictor.tables[alpha][None][terms.first_cells]
    twins = np.array([[lowest_twin(limit) for limit in limits.tolist()]])
    is_lone = (keeps(twins) & (twins < limits) & ~keeps(np.nextafter(twins, np.inf)))[0]
    if terms.layout.logits or not is_lone.any():
        return kept
    twin = terms.of_group("twin", np.where(is_lone, twins[0], np.inf))
    return [reaches | score.equals(twin) for reaches, score in zip(kept, terms.stored, strict=True)]


SQL = Sql(_added, methods=("recall", "precision", "claims"), column_keys=CLASS_KEYS)
