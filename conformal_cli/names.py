"""The column names that are recognised without flags."""

import re
from collections.abc import Collection

from conformal_cli.layout import NUMBER_ROLES

ROLES = {
    "label": ("label", "y", "y_true", "true_label", "target", "actual", "truth"),
    **{role.name: role.common_names for role in NUMBER_ROLES if role.common_names},
    "id": ("id",),
}
MODELS = ("model_version", "model_id")
# As statsforecast, mlforecast and Prophet name them.
SERIES = ("unique_id",)
TIMES = ("ds",)
ORIGINS = ("cutoff",)
PREFIXES = ("p_", "prob_", "proba_", "probability_", ".pred_")
# A column for each class: after a prefix, and as H2O, PMML and CatBoost write them.
PROBABILITY_PATTERNS = (*(prefix + "*" for prefix in PREFIXES), "p*", "probability(*)", "probability:class=*")
LOGIT_PREFIXES = ("logit_", "logits_")
LOGITS = ("logit", "logits")
SINGLE_PROBABILITY = ("p", "prob", "probs", "proba", "probability", "probabilities", "y_prob", "y_proba")
CLASS_LISTS = ("labels", "classes")
SCORES = ("score", "scores", "confidence")
ANOMALY_SCORES = ("score", "anomaly_score", "outlier_score")
ANOMALY_LABELS = ("is_anomaly", "anomaly", "is_outlier")
TRUTH_MARKS = ("labels", "is_true", "correct", "is_correct")
# lm-evaluation-harness gives each choice a list that starts with its log-likelihood.
LIKELIHOODS = "filtered_resps"
RELEVANCE = ("relevant", "is_relevant", "relevance")
INDICATORS = ("y_*", "label_*")
TREC_RUN = ("query", "q0", "doc", "rank", "score", "run")
TREC_QRELS = ("query", "iteration", "doc", "label")
TOP_CLASS = ("predict", "predicted", "predicted_label", "predicted_class", "pred_label", "pred_class", ".pred_class")
NOT_CLASSES = (".pred_class", ".pred_lower", ".pred_upper")
# What pandas calls an index with no name: in CSV, after reading that CSV back, and in Parquet.
INDEX_NAMES = ("", "Unnamed: 0", "__index_level_0__")
PREDICTION_SET = "prediction_set"
INTERVAL_ENDS = ("interval_lower", "interval_upper")
COVERAGE_IN_NAME = r"(\d+(?:\.\d+)?)"
_OWN_OUTPUT = (PREDICTION_SET, "set_size", *INTERVAL_ENDS, "p_value")
_KNOWN = {name for names in ROLES.values() for name in names} | {*SINGLE_PROBABILITY, *ANOMALY_SCORES, *SCORES}
_TRUE = "true|truth|groundtruth|gt|gold|actual|real|observed|correct|human"
_LABEL = "y|label|class|target|value"
_TRUTH_NAME = f"groundtruth|gt|gold|actuals|observed|({_TRUE})({_LABEL})|({_LABEL})({_TRUE}|test|obs)"
_PREDICTION_WORDS = "pred|predicted|prediction|hat|forecast|estimate|fitted"


def plain(name: str) -> str:
    """`True Label` as `true_label`."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def is_known(name: str) -> bool:
    return plain(name) in _KNOWN or plain(name).startswith(PREFIXES + LOGIT_PREFIXES + _OWN_OUTPUT)


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.casefold())


def speaks_of_truth(name: str) -> bool:
    """As `groundtruth` and `gold_label` do. Such a name is never taken unasked, but it rivals the common ones."""
    return re.fullmatch(_TRUTH_NAME, "".join(words(name))) is not None


def is_prediction_of(prediction: str, name: str) -> bool:
    """As `price_pred` is of `price`."""
    stem = [word for word in words(prediction) if not re.fullmatch(_PREDICTION_WORDS, word)]
    return stem != words(prediction) and stem == words(name) != []


def is_model_input(name: str) -> bool:
    return re.search("feature|embedding|input", name.casefold()) is not None


def is_index(name: str) -> bool:
    return name in INDEX_NAMES or re.fullmatch(r"__index_level_\d+__", name) is not None


def is_place(name: str) -> bool:
    """As pandas, Polars, DuckDB, R and this tool name a column that has no name."""
    return re.fullmatch(r"(column_?|V|X)?\d+", name) is not None


def measures_among(names: Collection[str]) -> set[str]:
    """The columns whose names say that they hold a model's numbers, or the values that it predicts."""
    own = {*SINGLE_PROBABILITY, *SCORES, *ROLES["sigma"], *ROLES["lower"], *ROLES["upper"], *ROLES["pred"]}
    found = {name for name in names if plain(name) in own or plain(name).startswith((*PREFIXES, "interval_"))}
    if all(plain(name) not in SINGLE_PROBABILITY and not plain(name).startswith(PREFIXES) for name in found):
        return found and found | {name for name in names if plain(name) in ROLES["label"]}
    # Beside probabilities, the label and the prediction are classes.
    return {name for name in found if plain(name) not in ROLES["pred"]}
