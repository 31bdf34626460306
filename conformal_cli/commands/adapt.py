from typing import Any

from conformal_cli.commands.keywords import ADAPT, AdaptFiles
from conformal_cli.commands.results import check_document_name, write_document
from conformal_cli.commands.session import Data, Path, Session
from conformal_cli.errors import counted
from conformal_cli.kinds.steps.checking import check_later
from conformal_cli.monitor.adapt import adapt_to
from conformal_cli.options import AdaptOptions, require
from conformal_cli.render.view import Note
from conformal_cli.threshold import Threshold


def adapt(data: Data, threshold: Threshold | Path, **options: Any) -> Threshold:
    """The next threshold, moved to follow the misses among these labelled predictions.

    >>> import conformal_cli
    >>> threshold = conformal_cli.calibrate({"pred": [10.5, 20.5] * 10, "label": [12.5, 19.5] * 10})
    >>> missed = conformal_cli.predict({"pred": [30.0] * 5, "label": [40.0] * 5}, threshold)
    >>> adapt(missed, threshold).thresholds[0].threshold > threshold.thresholds[0].threshold
    True
    """
    with Session(ADAPT, data, options) as session:
        files, chosen = session.take(AdaptFiles), session.take(AdaptOptions)
        check_document_name(files.output, "-o")
        # Opened first, so that no other run replaces the threshold between reading and writing it.
        output = session.open(files.output)
        # A replay needs the calibrated threshold again next time.
        threshold = session.threshold(threshold, replaceable=chosen.every is None)
        is_second_replay = chosen.every is not None and threshold.adapted
        require(not is_second_replay, "a replay starts from a threshold that has not adapted. Pass the calibrated one")
        source, flags = session.source(threshold, skip_other_calibrations=True)
        result = adapt_to(source, threshold, flags, chosen, session.run)
        if failure := check_later(source.name, threshold, session.run):
            raise failure
        write_document(output, result.threshold)
    summary = (
        f"Counted {counted(result.counted, 'new label')}; {result.counted_before:,} had been counted before, and "
        f"{counted(result.unlabelled, 'row')} await theirs."
    )
    session.listener.summary(lambda: [Note(summary), Note(result.threshold.guarantee, strong=True)])
    return result.threshold
