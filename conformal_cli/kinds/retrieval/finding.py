"""The columns of retrieval: a row for each item of each example."""

from conformal_cli.columns.finder import Finder
from conformal_cli.errors import quoted
from conformal_cli.kinds.finding import Discovery, check_class_scores
from conformal_cli.kinds.retrieval.methods import AUTO_SCORE, HIT_METHODS, SCORE, merit_of
from conformal_cli.kinds.risk.finding import find_items, locate_items
from conformal_cli.kinds.risk.spec import Items
from conformal_cli.layout import Layout
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration
from conformal_cli.schema.strict import must


def find_hits(finder: Finder, shared: Layout, options: CalibrateOptions) -> Discovery:
    return find_items(finder, shared, HIT_METHODS["hit"])


def locate_hits(finder: Finder, threshold: Calibration, layout: Items) -> Items:
    if merit_of(threshold) is not None and layout.example is None:
        raise finder.error(
            f"each item is judged beside the others of its {quoted(threshold.columns.example)}, and that column is "
            "missing. Add it under that name"
        )
    return locate_items(finder, threshold, layout)


def check_hits(file: Calibration) -> None:
    check_class_scores(file)
    must(file.columns.example and file.columns.positive, "the columns are not those of a long table")
    must(file.params[SCORE.name] != AUTO_SCORE, "the score was never chosen")
