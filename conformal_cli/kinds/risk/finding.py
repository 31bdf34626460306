"""Layouts for risk control: binary files, multi-label files, and long tables of items."""

from dataclasses import replace

from conformal_cli import names as known
from conformal_cli.columns.find_classes import NEGATIVES, match_classes, name_classes, positive_class
from conformal_cli.columns.find_probs import Found, family, find_probabilities
from conformal_cli.columns.finder import Finder, joined_list
from conformal_cli.columns.negatives import other_labels
from conformal_cli.errors import listed, pasted, quoted
from conformal_cli.kinds.finding import Discovery, locate_class_scores, locate_label, some_labels
from conformal_cli.kinds.risk.methods import RISK_METHODS, RiskMethod
from conformal_cli.kinds.risk.spec import Items
from conformal_cli.layout import Layout, converted
from conformal_cli.options import CalibrateOptions, require
from conformal_cli.schema.calibration import Calibration
from conformal_cli.values.arrays import is_list
from conformal_cli.values.keys import keys_of


def find_risk(finder: Finder, shared: Layout, options: CalibrateOptions) -> Discovery:
    return find_items(finder, shared, RISK_METHODS[options.method or next(iter(RISK_METHODS))])


def find_items(finder: Finder, shared: Layout, method: RiskMethod) -> Discovery:
    flags = finder.flags
    name = f"--method {method.name}"
    require(flags.score_column is None, f"{name} takes its scores from --probs, where higher means keep")
    require(not flags.partial, f"{name} takes any scores as they are, so --partial has no meaning. Leave it out")
    require(
        flags.example or not method.needs_example,
        f"{name} needs --example COL, the answer or query that each row belongs to",
    )
    layout = converted(shared, Items, example=finder.role("example"))
    refuse_one_label_for_each_example(finder, layout.example)
    pattern = _indicator_pattern(finder)
    require(not (pattern and flags.positive), "each label has a 0/1 column of its own. Leave --positive out")
    label = None if pattern else finder.role("label", known.ROLES["label"] + known.TRUTH_MARKS)
    taken = {*layout.key, layout.example, label, *(family(finder.names, pattern).columns if pattern else ())}
    labels = some_labels(finder, label)
    found = find_probabilities(finder, labels, {name for name in taken if name is not None})
    if found is None and len(scores := finder.named(known.SCORES)) == 1:
        found = Found("single", scores, None, 2)
    wanted = finder.wanted("label", "the truth") if label is None and not pattern else {}
    if found is None:
        raise finder.missing(wanted | {"the model's scores": ["--probs COLS"]})
    if wanted:
        raise finder.missing(wanted)

    if label is not None and (found.shape == "single" or flags.positive or _is_binary(finder, found, label)):
        layout, classes = _one_class(finder, replace(layout, label=label), found, labels)
        return Discovery(method.name, _with_negatives(finder, layout, label), classes)
    require(
        layout.example is None,
        "a long table (--example) has one score for each row. Name that column with --probs. If the scores are lists, "
        "first give each item a row of its own, as pandas' explode does",
    )
    require(found.shape != "single", "a pattern in --label needs a probability column for each label")
    layout, classes = name_classes(finder, layout, found, [])
    layout = replace(layout, label=label, label_is_position=False)
    if pattern:
        layout = replace(layout, indicators=indicator_columns(finder, pattern, classes))
    return Discovery(method.name, layout, classes)


def locate_items(finder: Finder, threshold: Calibration, layout: Items) -> Items:
    located = locate_class_scores(finder, threshold, layout)
    _refuse_score_of_another_class(finder, layout, located)
    return located


def locate_marks(finder: Finder, threshold: Calibration, calibrated: Items) -> Items:
    _refuse_another_positive(finder, calibrated)
    refuse_one_label_for_each_example(finder, calibrated.example and finder.role("example"))
    chosen = finder.flags.label
    if chosen is not None and "*" in chosen and finder.lookup(chosen) is None:
        indicators = indicator_columns(finder, chosen, threshold.classes or [])
    elif chosen is None and finder.present(calibrated.indicators):
        indicators = tuple(finder.column(name, "one of the threshold's labels") for name in calibrated.indicators)
    else:
        return locate_label(finder, threshold, calibrated)
    return replace(calibrated, label=None, indicators=indicators).with_key(finder.key())


def _with_negatives(finder: Finder, layout: Items, label: str) -> Items:
    classes_are_named = layout.shape == "wide" or layout.order
    if layout.positive is None or layout.label_is_position or (layout.positive in NEGATIVES and not classes_are_named):
        return layout
    return replace(layout, negatives=other_labels(finder, label, layout.positive, may_lack_positives=False))


def refuse_one_label_for_each_example(finder: Finder, example: str | None) -> None:
    if finder.flags.truth is not None and example is not None and finder.key() == (example,):
        raise finder.error(
            f"--truth is joined on {quoted(example)} alone, so all of its items would get one label. Add the column "
            f"that names the item, as in --id {pasted(joined_list([example, 'COL']))}"
        )


def _is_binary(finder: Finder, found: Found, label: str) -> bool:
    """Whether two score columns are the two sides of one 0/1 label, rather than two tags."""
    if found.count != 2 or is_list(finder.source.schema.field(label).type):
        return False
    labels = set(finder.survey.distinct(label, enough=4))
    return any(labels <= {yes, *no} for yes, no in NEGATIVES.items())


def _one_class(finder: Finder, layout: Items, found: Found, labels: list[str]) -> tuple[Items, list[str]]:
    positive = positive_class(finder, found, labels)
    if found.shape == "single":
        columns = (finder.unique(found.columns[0]),)
        return replace(layout, shape="single", probs=columns, positive=positive, logits=finder.flags.logits), [positive]
    layout, classes = name_classes(finder, layout, found, labels, one_class=True)
    keys = keys_of(classes)
    if layout.label_is_position and finder.flags.positive is None:
        positive = keys[1]
    if positive not in keys:
        raise finder.error(f"the positive class {quoted(positive)} is not one of {listed(classes)}. Correct --positive")
    require(not layout.logits, "with --logits, give the positive class's log-odds as one column in --probs")
    if layout.shape == "wide":
        order = layout.order if layout.label_is_position else ()
        layout = replace(layout, probs=(layout.probs[keys.index(positive)],), order=order)
    return replace(layout, positive=positive), [classes[keys.index(positive)]]


def _indicator_pattern(finder: Finder) -> str | None:
    label = finder.flags.label
    if label is not None:
        return label if "*" in label and finder.lookup(label) is None else None
    if finder.named(known.ROLES["label"]):
        return None
    return next((pattern for pattern in known.INDICATORS if family(finder.names, pattern).count > 1), None)


def indicator_columns(finder: Finder, pattern: str, classes: list[str]) -> tuple[str, ...]:
    found = family(finder.matching(pattern, "--label"), pattern)
    match = match_classes(found.names or [], classes)
    if odd := sorted(match.missing + match.new):
        raise finder.error(f"{listed(odd)} must have both a score column and a column matching {quoted(pattern)}")
    return tuple(finder.unique(found.columns[place]) for place in match.places)


def _refuse_another_positive(finder: Finder, calibrated: Items) -> None:
    if finder.flags.positive is None:
        return
    given = keys_of([finder.flags.positive])[0]
    require(calibrated.positive is not None, "each label has a score of its own, so --positive has no meaning")
    require(
        given == calibrated.positive or {given, calibrated.positive} <= NEGATIVES.keys(),
        f"this threshold is for the class {quoted(calibrated.positive)}. Leave --positive out, and give that class's "
        "scores and labels as calibration had them",
    )


def _refuse_score_of_another_class(finder: Finder, calibrated: Items, located: Items) -> None:
    """Scores need not be probabilities, so those of another class cannot be turned into the one that was cut."""
    _refuse_another_positive(finder, calibrated)
    is_renamed = list(located.probs) != finder.present(calibrated.probs)
    if calibrated.positive is None or located.shape != "single" or not is_renamed:
        return
    negatives = [*calibrated.negatives, *NEGATIVES.get(calibrated.positive, ())]
    found = find_probabilities(finder, [calibrated.positive, *negatives], located.taken)
    if found is not None and found.names and (named := keys_of(found.names)[0]) in negatives:
        raise finder.error(
            f"{quoted(located.probs[0])} speaks of the class {quoted(named)}, but the cut is on the score of "
            f"{quoted(calibrated.positive)}. Export that score or, if this is it, rename the column"
        )
