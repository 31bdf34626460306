"""The columns of Venn-Abers: the probabilities of exactly two classes."""

from dataclasses import replace
from itertools import pairwise

from conformal_cli.columns.find_classes import name_classes
from conformal_cli.columns.find_probs import find_probabilities
from conformal_cli.columns.finder import Finder, choices
from conformal_cli.errors import counted, listed
from conformal_cli.kinds.accepted import enforce, given_flags
from conformal_cli.kinds.finding import Discovery, check_class_scores, some_labels
from conformal_cli.kinds.venn_abers.options import NOT_WITH_VENN_ABERS
from conformal_cli.kinds.venn_abers.outputs import ENDS
from conformal_cli.kinds.venn_abers.task import VENN_ABERS_METHODS
from conformal_cli.layout import ClassScores, Layout, converted
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration
from conformal_cli.schema.strict import must
from conformal_cli.values.keys import keys_of


def find_venn_abers(finder: Finder, shared: Layout, options: CalibrateOptions) -> Discovery:
    enforce(NOT_WITH_VENN_ABERS, given_flags(finder.flags))
    layout = converted(shared, ClassScores, label=finder.role("label"))
    labels = some_labels(finder, layout.label)
    found = find_probabilities(finder, labels, layout.taken)
    if found is None:
        wanted = finder.wanted_label() | {"a probability": ["--probs COL"]}
        raise finder.missing(wanted, "A model's margin also needs --logits")
    layout, classes = name_classes(finder, layout, found, labels, one_class=True)
    if len(classes) != 2:
        raise finder.error(
            f"venn-abers is for two classes, not {counted(len(classes), 'class')}. To calibrate the probabilities "
            "of more, leave the method out and pass --param temperature=fit"
        )
    if finder.flags.positive is not None and layout.shape != "single":
        by_key = dict(zip(keys_of(classes), classes, strict=True))
        if (positive := by_key.get(keys_of([finder.flags.positive])[0])) is None:
            raise finder.error(f"--positive names neither class. Pass {choices('--positive', classes)}")
        layout = replace(layout, positive=positive)
    if clashes := [name for name in classes if name.casefold() in ENDS]:
        raise finder.error(
            f"the class {listed(clashes)} would share its column with calibrated_low or calibrated_high. Rename it"
        )
    return Discovery(next(iter(VENN_ABERS_METHODS)), layout, classes)


def check_venn_abers(file: Calibration) -> None:
    check_class_scores(file)
    must(len(file.classes or ()) == 2 and file.columns.score_column is None, "venn-abers needs two classes")
    must(not (file.adapted or file.pool_rare or file.columns.weight), "a setting does not fit venn-abers")
    calibrated = {frozenset((entry.group or {}).items()) for entry in file.thresholds}
    with_steps = {frozenset((steps.group or {}).items()) for steps in file.probability_steps}
    once_each = with_steps == calibrated and len(with_steps) == len(file.probability_steps)
    must(once_each, "a group's probability steps are missing, or are listed twice")
    for steps in file.probability_steps:
        must(len(steps.low) == len(steps.high) == len(steps.cuts) + 1, "probability steps and cuts do not pair up")
        in_order = all(first < second for first, second in pairwise(steps.cuts))
        in_order = in_order and steps.low == sorted(steps.low) and steps.high == sorted(steps.high)
        must(in_order, "probability steps are out of order")
        # On a cut, the later low goes with the earlier high.
        is_below = all(low < high for low, high in zip(steps.low[1:], steps.high, strict=False))
        must(is_below and steps.low[0] == 0 and steps.high[-1] == 1, "the low probabilities do not fit the high")
