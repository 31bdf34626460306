"""What the kinds share in finding their columns, at calibration and in a later file."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from conformal_cli import names as known
from conformal_cli.columns.find_classes import locate_classes
from conformal_cli.columns.find_probs import ONLY_TOP_CLASS, named_as_logits
from conformal_cli.columns.finder import Finder, joined_list
from conformal_cli.columns.vectors import paths_to_pairs
from conformal_cli.errors import DataError, pasted, quoted
from conformal_cli.layout import Layout, OfClasses, Spec
from conformal_cli.roles import PRED
from conformal_cli.schema.calibration import Calibration
from conformal_cli.schema.strict import must

# What holds the level, in a file with a row for each quantile. A plain `quantile` may as well be a feature.
LEVEL_NAMES = ("quantile_level", ".quantile_levels", "output_type_id")
WIDEN = "Give each level a column of its own, as pandas' pivot does, and name those with --quantile-columns"


@dataclass(frozen=True)
class Discovery:
    """How a calibration file is to be read."""

    method: str
    layout: Layout
    classes: Sequence[str] = ()
    # The features that are not numbers.
    categorical: Sequence[str] = ()


def some_labels(finder: Finder, label: str | None) -> list[str]:
    """Two are enough to tell binary labels. The reader checks on every row whatever else is concluded from them."""
    return [] if label is None else finder.survey.distinct(label, enough=2)


def locate_label(
    finder: Finder, threshold: Calibration, calibrated: Spec, names: Sequence[str] = known.ROLES["label"]
) -> Spec:
    """`calibrated` with a later file's label, which may be absent, and its key."""
    return calibrated.with_label(finder.role("label", names)).with_key(finder.key())


def locate_class_scores(finder: Finder, threshold: Calibration, layout: OfClasses) -> OfClasses:
    return locate_classes(finder, layout, threshold.classes or [])


def check_class_scores(file: Calibration) -> None:
    layout = file.columns
    if layout.score_column is None:
        expected = len(file.classes or ()) if layout.shape == "wide" else 1
        must(file.classes and layout.shape and len(layout.probs) == expected, "the columns do not fit the classes")


def no_model_output(finder: Finder, layout: Layout, flags: list[str]) -> DataError:
    wanted = finder.wanted_label() | {"the model's output": flags}
    return finder.missing(wanted, _layout_note(finder, layout))


def _layout_note(finder: Finder, layout: Layout) -> str:
    """What the names and types say of a file that needs a flag all the same."""
    if len(logits := named_as_logits(finder, finder.spare(layout.taken))) == 1 and not finder.flags.logits:
        return f"If {quoted(logits[0].choice)} holds logits, pass --logits"
    if finder.named([known.LIKELIHOODS]):
        return f"For lm-evaluation-harness, pass --probs {pasted(f'{known.LIKELIHOODS}.*.0')} --logits"
    paths = [path for field in finder.source.schema for path in paths_to_pairs(field.name, field.type)]
    if len(paths) == 1 and paths[0] not in finder.names:
        return f"For the classes with scores that are nested in it, pass --probs {pasted(paths[0])}"
    if finder.named(known.TOP_CLASS + PRED.common_names):
        return ONLY_TOP_CLASS
    if finder.named(known.SCORES + known.ANOMALY_SCORES):
        return f"Scores that rank items or anomalies need a --method, such as recall, hit or outlier. {ONLY_TOP_CLASS}"
    return quantiles_note(finder, layout.taken)


def quantiles_note(finder: Finder, taken: Collection[str]) -> str:
    """Empty unless the names speak of quantiles."""
    if levels := finder.named((*LEVEL_NAMES, "quantile", "quantiles")):
        return f"It may be in long form, with a row for each {quoted(levels[0])}. {WIDEN}"
    names = [name for name in finder.names if name not in taken and re.search(r"(?<![\d.])0\.\d+$", name)]
    if len(names) < 2:
        return ""
    return f"If its columns are quantiles, pass --quantile-columns {pasted(joined_list(names))}"
