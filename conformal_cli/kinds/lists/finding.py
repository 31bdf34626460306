"""Finding the lists of candidates, at calibration and in a later file."""

from dataclasses import replace

from conformal_cli.columns.find_classes import given_classes
from conformal_cli.columns.find_probs import Found, check_class_names, find_probabilities
from conformal_cli.columns.finder import Finder, joined_list
from conformal_cli.errors import listed
from conformal_cli.kinds.finding import Discovery, no_model_output, some_labels
from conformal_cli.kinds.lists.options import NO_CLASSES
from conformal_cli.kinds.lists.spec import Candidates
from conformal_cli.kinds.lists.task import LIST_METHODS
from conformal_cli.kinds.method import AUTO_METHOD
from conformal_cli.layout import ClassScores, Layout, converted
from conformal_cli.options import CalibrateOptions, require
from conformal_cli.schema.calibration import Calibration
from conformal_cli.schema.strict import must
from conformal_cli.values.keys import keys_of

NAME = "candidate_lists"


def find_lists(finder: Finder, shared: Layout, options: CalibrateOptions) -> Discovery:
    method = options.method
    layout = converted(shared, Candidates, label=finder.role("label"), example=finder.role("example"), partial=True)
    found = find_probabilities(finder, some_labels(finder, layout.label), layout.taken)
    if found is None:
        raise no_model_output(finder, layout, ["--probs COL"])
    require(
        method in (None, AUTO_METHOD, *LIST_METHODS),
        f"--method {method} {NO_CLASSES}. Use one of {', '.join(LIST_METHODS)}",
    )
    require(finder.flags.positive is None, "--positive is for a single probability column, not lists. Leave it out")
    classes = given_classes(finder) or []
    check_class_names(finder, classes)
    layout = replace(_placed(layout, found), logits=finder.flags.logits, order=tuple(classes))
    return Discovery(method or next(iter(LIST_METHODS)), layout)


def locate_lists(finder: Finder, threshold: Calibration, layout: Candidates) -> Candidates:
    """`layout` with this file's lists: the columns that calibration used, unless a flag names others."""
    flags = finder.flags
    require(flags.positive is None, "--positive is for a single probability column, not lists. Leave it out")
    given = given_classes(finder)
    require(
        given is None or keys_of(given) == keys_of(layout.order),
        "--classes differs from that of calibration, and the threshold holds only for those. Leave it out",
    )
    calibrated = finder.present(layout.probs) if finder.names_apply else []
    if flags.probs is None and not calibrated:
        raise finder.not_found(
            f"calibration used {listed(layout.probs)}, which is missing. If the same model's lists are here under "
            "another name, say so with --probs COL",
            ["--probs COL"],
        )
    finder = finder.with_flags(probs=flags.probs or joined_list(calibrated), partial=True)
    found = find_probabilities(finder, [], layout.taken)
    assert found is not None
    logits = flags.logits or (layout.logits and found.columns == calibrated)
    if found.shape == "single" and finder.type_of(found.columns[0]) != "number":
        # Text with no list among its first rows does not show its shape. The reader checks each row.
        candidates = layout.candidates and finder.needed("candidates", "the candidates", ())
        found = replace(found, shape=layout.shape, candidates=candidates)
    if found.shape != layout.shape:
        wanted = "named candidates" if layout.shape == "pairs" else "candidates that go by their position"
        raise finder.error(
            f"calibration had lists of {wanted}, which {listed(found.columns, 4)} does not hold. Correct --probs or "
            "--candidates"
        )
    return replace(_placed(layout, found), logits=logits)


def _placed(layout: Candidates, found: Found) -> Candidates:
    return replace(layout, shape=found.shape, probs=tuple(found.columns), candidates=found.candidates)


def check_lists(file: Calibration) -> None:
    layout = file.columns
    must(
        converted(layout, ClassScores).has_lists and len(layout.probs) == 1 and not file.classes,
        "the columns are not those of lists",
    )
    must(layout.weight is None and layout.score_column is None, "lists have no weights or ready-made scores")
