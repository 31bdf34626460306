"""Finding the lists of candidates, at calibration and in a later file."""

from dataclasses import replace

from conformal_cli.columns.find_classes import given_classes
from conformal_cli.columns.find_probs import Found, check_class_names, find_probabilities
from conformal_cli.columns.finder import Finder, joined_list
from conformal_cli.errors import listed
from conformal_cli.kinds.columns import Discovery
from conformal_cli.kinds.lists.options import NO_CLASSES
from conformal_cli.kinds.lists.task import LIST_METHODS
from conformal_cli.kinds.method import AUTO_METHOD
from conformal_cli.layout import Layout
from conformal_cli.options import require
from conformal_cli.values.keys import keys_of

NAME = "candidate_lists"


def discover_lists(finder: Finder, layout: Layout, found: Found, method: str | None) -> Discovery:
    require(
        method in (None, AUTO_METHOD, *LIST_METHODS),
        f"--method {method} {NO_CLASSES}. Use one of {', '.join(LIST_METHODS)}",
    )
    require(finder.flags.positive is None, "--positive is for a single probability column, not lists. Leave it out")
    classes = given_classes(finder) or []
    check_class_names(finder, classes)
    layout = replace(_placed(layout, found), partial=True, logits=finder.flags.logits, order=tuple(classes))
    return Discovery(NAME, method or next(iter(LIST_METHODS)), layout)


def locate_lists(finder: Finder, layout: Layout) -> Layout:
    """`layout` with this file's lists: the columns that calibration used, unless a flag names others."""
    flags = finder.flags
    require(flags.positive is None, "--positive is for a single probability column, not lists. Leave it out")
    given = given_classes(finder)
    require(
        given is None or keys_of(given) == keys_of(layout.order),
        "--classes differs from that of calibration, and the threshold holds only for those. Leave it out",
    )
    calibrated = finder.present(finder.remembered.probs)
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
        found = replace(found, shape=layout.shape or "pairs", candidates=candidates)
    if found.shape != layout.shape:
        wanted = "named candidates" if layout.shape == "pairs" else "candidates that go by their position"
        raise finder.error(
            f"calibration had lists of {wanted}, which {listed(found.columns, 4)} does not hold. Correct --probs or "
            "--candidates"
        )
    return replace(_placed(layout, found), logits=logits)


def _placed(layout: Layout, found: Found) -> Layout:
    return replace(layout, shape=found.shape, probs=tuple(found.columns), candidates=found.candidates)
