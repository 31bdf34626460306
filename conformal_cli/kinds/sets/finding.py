"""Finding the probabilities of the classes, for sets."""

from conformal_cli.columns.find_classes import name_classes
from conformal_cli.columns.find_probs import find_probabilities
from conformal_cli.columns.finder import Finder
from conformal_cli.kinds.finding import (
    Discovery,
    check_class_scores,
    no_model_output,
    some_labels,
)
from conformal_cli.kinds.sets.methods import SET_METHODS, for_pooled_classes
from conformal_cli.kinds.sets.order import check_order
from conformal_cli.layout import ClassScores, Layout, converted
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration
from conformal_cli.schema.strict import must


def find_sets(finder: Finder, shared: Layout, options: CalibrateOptions) -> Discovery:
    layout = converted(shared, ClassScores, label=finder.role("label"), example=finder.role("example"))
    labels = some_labels(finder, layout.label)
    found = find_probabilities(finder, labels, layout.taken)
    if found is None:
        raise no_model_output(finder, layout, ["--probs COLS"])
    method = options.method or next(iter(SET_METHODS))
    if options.per_class and options.pool_rare:
        method = for_pooled_classes(method)
    layout, classes = name_classes(finder, layout, found, labels)
    if method in SET_METHODS and SET_METHODS[method].ordered:
        check_order(finder, layout, classes, options.order)
    return Discovery(method, layout, classes)


def check_sets(file: Calibration) -> None:
    check_class_scores(file)
    learns = SET_METHODS[file.method].learn is not None
    must(file.all_learned or not learns, f"the method {file.method} needs what it learned")
