"""Readings that the names allow but the values rule out, and what to say when there is no reading at all."""

from collections.abc import Collection, Sequence

from conformal_cli import names as known
from conformal_cli.columns.advice import path_flags, prediction_flags, probability_flags
from conformal_cli.columns.finder import Finder
from conformal_cli.columns.found import top_class_only
from conformal_cli.columns.quantiles import lies_above
from conformal_cli.core import Array
from conformal_cli.errors import DataError, pasted, quoted
from conformal_cli.layout import Layout

_BINARY = ({"0", "1"}, {"false", "true"})
# Counting distinct values stops here; no classifier has more classes.
_MOST_VALUES = 100_000
_ANOMALIES = "For an anomaly detector's scores, pass --method outlier"


def refuse_top_probability(finder: Finder, column: str) -> None:
    """A lone probability that never falls below a half, beside varying predictions, is that of the top class."""
    tops = finder.named(known.TOP_CLASS + known.ROLES["pred"])
    if finder.flags.probs or not tops or not finder.survey.numbers_always([column], lambda values: values >= 0.5):
        return
    for top in tops:
        if len(finder.survey.distinct(top, enough=2)) > 1:
            raise finder.error(
                f"{quoted(column)} is never below 0.5, so it looks like the probability of each row's top class. "
                f"Export the positive class's probability or, if that is what it is, pass --probs {pasted(column)}"
            )


def refuse_classifier_output(finder: Finder, label: str, pred: str) -> None:
    """A common name such as `prediction` can also hold classes, or the probability of one."""
    if finder.numbers(pred) is None:
        raise top_class_only(finder, pred)
    survey = finder.survey
    if survey.numbers_always([pred], lambda values: (values >= 0) & (values <= 1)):
        labels = set(survey.distinct(label, enough=3))
        whole = survey.numbers_always([pred], _are_whole)
        if not whole and labels and any(labels <= pair for pair in _BINARY):
            raise _two_readings(finder, pred, "--pred", "a number to be given an interval")
    if finder.numbers(label) is None:
        return
    if survey.numbers_always([label, pred], lambda *both: _are_whole(both[0]) & _are_whole(both[1])):
        _refuse_class_numbers(finder, label, pred)


def _are_whole(values: Array) -> Array:
    return values % 1 == 0


def _refuse_class_numbers(finder: Finder, label: str, pred: str) -> None:
    if finder.named(known.ROLES["sigma"] + known.ROLES["lower"]):
        return
    labels, predictions = (set(finder.survey.distinct(name, enough=_MOST_VALUES)) for name in (label, pred))
    if not 1 < len(labels) < _MOST_VALUES or 2 * len(predictions & labels) <= len(predictions):
        return
    # With nearly as many classes as rows the labels hardly repeat, but a classifier still hits them exactly.
    if 2 * len(labels) <= finder.survey.rows(label) or finder.survey.share([label, pred], lambda a, b: a == b) > 0.5:
        raise finder.error(
            f"{quoted(pred)} takes the labels' own whole numbers, so it may hold only each row's top class, and sets "
            "need a probability for every class. Export them all (predict_proba in scikit-learn) or, for intervals "
            f"around a number, pass --pred {pasted(pred)}"
        )


def refuse_swapped_ends(finder: Finder, lower: str, upper: str) -> None:
    if lies_above(finder, lower, upper):
        raise finder.error(
            f"{quoted(lower)} lies above {quoted(upper)}. Swap them: --lower {pasted(upper)} --upper {pasted(lower)}"
        )


def refuse_marked_scores(finder: Finder, column: str) -> None:
    """Beside a column that says which rows are right, a plain `score` is likely the model's own: higher is better."""
    marks = finder.named(known.TRUTH_MARKS + known.RELEVANCE)
    if not marks:
        return
    method = _retrieval_flags(finder) or "--method recall"
    raise finder.error(
        f"{quoted(column)} beside {quoted(marks[0])} is ambiguous. To keep the rows that score high, pass {method} "
        f"--label {pasted(marks[0])}; if it is a ready-made nonconformity score, pass --score-column {pasted(column)}"
    )


def _retrieval_flags(finder: Finder) -> str | None:
    queries = finder.present([finder.flags.example]) or finder.named(known.QUERIES)
    return f"--method hit --example {pasted(queries[0])}" if queries else None


def no_model_output(finder: Finder, label: str | None, labels: Sequence[str], taken: Collection[str]) -> DataError:
    """Why neither probabilities nor a prediction were found, with the flags that are likely to be meant."""
    binary = len(labels) > 0 and any(set(labels) <= pair for pair in _BINARY)
    scores = [name for name in finder.named(known.SCORES) if finder.numbers(name) is not None]
    if anomalies := [name for name in finder.named(known.ANOMALY_SCORES) if name not in scores]:
        return finder.error(f"{quoted(anomalies[0])} looks like anomaly scores. For those, pass --method outlier")
    if scores and binary and (retrieval := _retrieval_flags(finder)):
        return finder.error(
            f"{quoted(scores[0])} looks like a retriever's. To keep a relevant item for each query, pass {retrieval}; "
            f"if it is the probability of the positive class, pass --probs {pasted(scores[0])}"
        )
    if scores and binary:
        return _two_readings(finder, scores[0], "--score-column", f"a ready-made nonconformity score. {_ANOMALIES}")
    sets = probability_flags(finder, taken, sorted(labels))
    numeric_labels = label is None or finder.numbers(label) is not None
    if not sets and (tops := finder.named(known.TOP_CLASS + known.ROLES["pred"])) and not numeric_labels:
        return top_class_only(finder, tops[0])
    if not sets and scores and not numeric_labels:
        return finder.error(
            f"a label and {quoted(scores[0])} look like only each row's top class, and sets need a probability for "
            f"every class. Export them all or, if these are ready-made scores, pass --score-column {pasted(scores[0])}"
        )
    likely = sets or path_flags(finder) or prediction_flags(finder, taken, label)
    general = (
        "name class probabilities with --probs (and --classes if they have no names), a prediction with --pred, or "
        "ready-made scores with --score-column"
    )
    if likely:
        return finder.error(f"no model output was found. Try {' or '.join(likely)}; otherwise {general}")
    return finder.error(f"no model output was found. To go on, {general}")


def _two_readings(finder: Finder, column: str, flag: str, meaning: str) -> DataError:
    return finder.error(
        f"{quoted(column)} beside a 0/1 label is ambiguous. Pass --probs {pasted(column)} if it is the probability "
        f"of the positive class, or {flag} {pasted(column)} if it is {meaning}"
    )


def refuse_output_as_label(finder: Finder, layout: Layout) -> None:
    outputs = finder.present(name for own in layout.per_target for name in (*own.roles.values(), *own.quantiles))
    for label in layout.truth_columns:
        if label in outputs:
            raise finder.error(
                f"{quoted(label)} is the model's output, so it cannot be a label. Join the labels with --truth FILE"
            )
