"""A cut holds for one class's score. Scores need not be probabilities, so another class's cannot be turned into it."""

from conformal_cli.columns.find_classes import NEGATIVES
from conformal_cli.columns.find_probs import find_probabilities
from conformal_cli.columns.finder import Finder
from conformal_cli.errors import quoted
from conformal_cli.layout import Layout
from conformal_cli.options import require
from conformal_cli.values.keys import keys_of


def refuse_another_positive(finder: Finder, calibrated: Layout) -> None:
    if finder.flags.positive is None:
        return
    given = keys_of([finder.flags.positive])[0]
    require(calibrated.positive is not None, "each label has a score of its own, so --positive has no meaning")
    require(
        given == calibrated.positive or {given, calibrated.positive} <= NEGATIVES.keys(),
        f"this threshold is for the class {quoted(calibrated.positive)}. Leave --positive out, and give that class's "
        "scores and labels as calibration had them",
    )


def refuse_score_of_another_class(finder: Finder, calibrated: Layout, located: Layout) -> None:
    refuse_another_positive(finder, calibrated)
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
