"""The method of CV+."""

from dataclasses import replace

from conformal_cli.kinds.intervals.methods import INTERVAL_METHODS
from conformal_cli.kinds.method import by_name

TASK_NAME = "cross_validation"
FOLD_METHODS = by_name(
    replace(
        INTERVAL_METHODS["absolute"],
        name="cv+",
        summary="from out-of-fold predictions, with no rows held out; needs --fold",
        paper="Barber, Candès, Ramdas and Tibshirani (2021), Predictive Inference with the Jackknife+",
    )
)
