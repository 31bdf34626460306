"""The methods for intervals. Each turns the model's output into a `Band`, which both scores and gives the ends."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.rows import NumberRows
from conformal_cli.errors import has_extra
from conformal_cli.kinds.intervals.additive import additive
from conformal_cli.kinds.intervals.bands import Band
from conformal_cli.kinds.intervals.boosting import FEWEST_ROWS
from conformal_cli.kinds.intervals.scale import fit_scale
from conformal_cli.kinds.method import ANY_SCORE, TUNING, Method, Param, by_name
from conformal_cli.kinds.sample import Sample
from conformal_cli.roles import LOWER, PRED, SIGMA, UPPER, Check, Role
from conformal_cli.schema.calibration import Learned, ParamValue

# By the name of their role, or as a method learned them.
Numbers: TypeAlias = Mapping[str, Array]
# A prediction this far below the usual one would stop a nightly run, or get an interval of no width.
_NEAR_ZERO = 50


@dataclass(frozen=True, kw_only=True)
class IntervalMethod(Method):
    formula: Callable[[Numbers, Numbers], Band]
    needs: tuple[Role, ...]
    # Roles that it uses if a column has their common name, and those that it uses only if a flag names one.
    finds: tuple[Role, ...] = ()
    takes: tuple[Role, ...] = ()
    checks: Mapping[Role, Check] = field(default_factory=dict)
    # With a column in this role, there is nothing to learn.
    learns_unless: Role | None = None
    # Whether, under these parameters, each end has a limit of its own.
    sides_apart: Callable[[Mapping[str, ParamValue]], bool] = lambda params: False
    # Whether the band has one centre. Its scores are then never negative, and its errors give a distribution.
    centred: bool = True
    # Whether its tables follow --features, and so are fitted by `boosting.py`.
    has_features: bool = False
    # Whether `auto` and `compare` may try it on these rows.
    suits: Callable[[Sample], bool] = lambda sample: True


def absolute(rows: Numbers, learned: Numbers) -> Band:
    return Band(rows["pred"], rows["pred"])


def normalized(rows: Numbers, learned: Numbers) -> Band:
    scale = rows.get("sigma")
    if scale is None:
        scale = np.interp(rows["pred"], learned["scale_pred"], learned["scale_error"])
    return Band(rows["pred"], rows["pred"], scale)


def relative(rows: Numbers, learned: Numbers) -> Band:
    return Band(rows["pred"], rows["pred"], scale=rows["pred"])


def signed(rows: Numbers, learned: Numbers) -> Band:
    return Band(rows["pred"], rows["pred"], rows.get("sigma"))


def cqr(rows: Numbers, learned: Numbers) -> Band:
    return Band(rows["lower"], rows["upper"], rows.get("sigma"))


def _learn_scale(tuning: NumberRows) -> Learned:
    if not tuning.count:
        return {"scale_pred": [1.0], "scale_error": [1.0]}
    pred = tuning.numbers["pred"]
    knots, errors = fit_scale(pred, np.abs(tuning.label - pred))
    return {"scale_pred": knots.tolist(), "scale_error": errors.tolist()}


def _safely_positive(sample: Sample) -> bool:
    if not sample.rows.count:
        return False
    return sample.least_predictions[0] > float(np.median(sample.rows.numbers["pred"])) / _NEAR_ZERO > 0


INTERVAL_METHODS = by_name(
    IntervalMethod(
        "absolute",
        "prediction +- one width",
        paper="Lei and others (2018), Distribution-Free Predictive Inference for Regression",
        formula=absolute,
        needs=(PRED,),
    ),
    IntervalMethod(
        "normalized",
        "width follows --sigma, or a scale learned from the prediction",
        paper="Angelopoulos and Bates (2021), A Gentle Introduction to Conformal Prediction and Distribution-Free "
        "Uncertainty Quantification, section 2.3",
        formula=normalized,
        needs=(PRED,),
        finds=(SIGMA,),
        learn=_learn_scale,
        learns_unless=SIGMA,
    ),
    IntervalMethod(
        "relative",
        "width in proportion to the prediction",
        paper="Gibbs and Candès (2021), Adaptive Conformal Inference Under Distribution Shift, section 2.2",
        formula=relative,
        needs=(PRED,),
        checks={PRED: Check(lambda pred: pred > 0, "is not above 0, as the method relative needs. Use normalized")},
        suits=_safely_positive,
    ),
    IntervalMethod(
        "signed",
        "each side on its own, for skewed errors",
        paper="Barber, Candès, Ramdas and Tibshirani (2021), Predictive Inference with the Jackknife+, appendix A",
        formula=signed,
        needs=(PRED,),
        takes=(SIGMA,),
        sides_apart=lambda params: True,
        score_range=ANY_SCORE,
    ),
    IntervalMethod(
        "cqr",
        "corrects the quantile predictions --lower and --upper",
        paper="Romano, Patterson and Candès (2019), Conformalized Quantile Regression",
        params=(Param("symmetric", True),),
        variants=({"symmetric": False},),
        formula=cqr,
        needs=(LOWER, UPPER),
        takes=(SIGMA,),
        sides_apart=lambda params: params.get("symmetric") is False,
        centred=False,
        score_range=ANY_SCORE,
    ),
    IntervalMethod(
        "learned",
        "each end follows the prediction and any --features",
        paper="Romano, Patterson and Candès (2019), Conformalized Quantile Regression",
        params=(replace(TUNING, default=0.5),),
        formula=additive,
        needs=(PRED,),
        has_features=True,
        centred=False,
        suits=lambda sample: sample.rows.count >= 2 * FEWEST_ROWS and has_extra("learned"),
    ),
)
