"""Ready-made scores in a calibration file."""

from conformal_cli import names as known
from conformal_cli.columns.find_classes import given_classes
from conformal_cli.columns.find_probs import Found, check_class_names
from conformal_cli.columns.finder import Finder
from conformal_cli.errors import pasted
from conformal_cli.kinds.finding import Discovery
from conformal_cli.kinds.intervals.methods import INTERVAL_METHODS
from conformal_cli.kinds.method import AUTO_METHOD
from conformal_cli.kinds.ready_made.binding import GIVEN
from conformal_cli.kinds.ready_made.spec import GivenScores
from conformal_cli.kinds.sets.methods import SET_METHODS
from conformal_cli.layout import Layout, converted
from conformal_cli.options import CalibrateOptions, require
from conformal_cli.roles import PRED, SCORE
from conformal_cli.schema.calibration import Calibration
from conformal_cli.schema.strict import must
from conformal_cli.values.keys import natural_order


def ready_made_column(finder: Finder, layout: Layout, found: Found | None) -> str | None:
    """The ready-made scores, if there are any. A plain `score` counts only where no label could be scored anew."""
    if finder.flags.probs or finder.flags.pred or finder.flags.quantile_columns:
        return None
    column = finder.role(SCORE.name)
    plainly_named = column is None and layout.label is None
    if plainly_named:
        column = next(iter(finder.named(["score"])), None)
    if column is None or finder.flags.score_column is not None:
        return column
    pred = finder.role(PRED.name)
    if (plainly_named or layout.label is not None) and (found or pred):
        other = f"--probs {pasted(found.choice)}" if found else f"--pred {pasted(pred)}"
        problem = f"it can be read in two ways. Choose with --score-column {pasted(column)} or {other}"
        raise finder.not_found(problem, ["--score-column COL", "--probs COLS" if found else "--pred COL"])
    # Beside a predicted class, or a mark on the rows that are right, a plain `score` may be the model's own.
    if plainly_named and finder.named(known.TOP_CLASS + known.TRUTH_MARKS + known.RELEVANCE):
        return None
    return column


def find_ready_made(finder: Finder, shared: Layout, options: CalibrateOptions) -> Discovery:
    """--score-column names them."""
    method = options.method
    learns = method in SET_METHODS and (SET_METHODS[method].learn is not None or SET_METHODS[method].ordered)
    learns = learns or (method in INTERVAL_METHODS and INTERVAL_METHODS[method].has_features)
    require(
        method != AUTO_METHOD and not learns, f"--method {method} needs the model's own output, not ready-made scores"
    )
    require(not finder.flags.partial, "--partial describes probabilities, not ready-made scores. Leave it out")
    layout = converted(shared, GivenScores, example=finder.role("example"), score_column=finder.role(SCORE.name))
    if not options.per_class:
        return Discovery(method or GIVEN, layout)
    label = finder.needed("label", "the true class")
    classes = given_classes(finder) or sorted(finder.survey.distinct(label), key=natural_order)
    check_class_names(finder, classes)
    return Discovery(method or GIVEN, layout.with_label(label), classes)


def check_ready_made(file: Calibration) -> None:
    must(file.score_range, "ready-made scores need their score_range")
