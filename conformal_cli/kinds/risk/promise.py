"""What risk control promises."""

from conformal_cli.kinds.promise import (
    EACH_GROUP,
    counts_as_miss,
    coverage_summary,
    promised_levels,
    units_of,
    usual_guarantee,
)
from conformal_cli.kinds.risk.methods import RISK_METHODS, RiskMethod
from conformal_cli.kinds.risk.task import has_single_items
from conformal_cli.schema.calibration import Calibration, Recipe


def risk_guarantee(threshold: Calibration, adapting: bool) -> str:
    method = RISK_METHODS[threshold.method]
    unscored = None
    if method.controlled == "recall" and threshold.columns.by and not has_single_items(threshold.columns):
        unscored = counts_as_miss("A positive with no score", threshold, units_of(threshold))
    return usual_guarantee(threshold, adapting, risk_claim(threshold, method), EACH_GROUP, unscored)


def risk_claim(threshold: Calibration, method: RiskMethod) -> str:
    for_rows = method.claim_for_rows if has_single_items(threshold.columns) else None
    unit = units_of(threshold).removesuffix("s")
    return (for_rows or method.claim).format(levels=promised_levels(threshold), unit=unit)


def risk_units(recipe: Recipe) -> str:
    is_recall = RISK_METHODS[recipe.method].controlled == "recall"
    return f"{units_of(recipe)} with a positive" if is_recall else units_of(recipe)


def risk_summary(threshold: Calibration) -> list[str]:
    return coverage_summary(threshold, risk_units(threshold))


def risk_unseen_effect(threshold: Calibration) -> str:
    return "everything kept" if RISK_METHODS[threshold.method].unseen_limit < 0 else "nothing kept or flagged"
