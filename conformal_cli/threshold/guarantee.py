"""What a threshold promises in words, and the digest by which its predictions are known."""

import json
import math

from conformal_cli.errors import counted, listed
from conformal_cli.kinds.promise import discovery_guarantee
from conformal_cli.kinds.table import kind_of
from conformal_cli.options import PredictOptions
from conformal_cli.schema.calibration import NAMING_KEYS, Calibration, Recipe


def guarantee(threshold: Calibration, online: bool = False) -> str:
    adapting = threshold.adapted or online
    promise = kind_of(threshold).guarantee(threshold, adapting)
    return " ".join(filter(None, [promise, None if adapting else _left_out(threshold), _clipping(threshold)]))


def promise_of_run(threshold: Calibration, options: PredictOptions) -> str:
    """What holds for the rows that `predict` wrote with these options."""
    if options.hardest:
        return "Only the hardest were written, and nothing is promised for rows chosen that way."
    if options.fdr:
        return discovery_guarantee(options.fdr)
    return guarantee(threshold, online=True) if options.online else threshold.guarantee


def unseen_groups_warning(threshold: Calibration, rows: int) -> str:
    """It speaks of the threshold, since written predictions may have been made in another way."""
    effect = kind_of(threshold).describe(threshold).unseen_effect
    if threshold.auto_lane is not None:
        effect += " and the route review"
    return (
        f"{counted(rows, 'row')} had a group of {listed(threshold.columns.by)} that calibration never saw. The "
        f"threshold gives such rows {effect}. Spell the groups as calibration did, or calibrate again with rows "
        "from them"
    )


def _left_out(threshold: Calibration) -> str | None:
    made = threshold.provenance
    if made.usable_share is None:
        return None
    # Rounded down, so that it is never 100%.
    share = f"{math.floor(made.usable_share * 1000) / 10:g}%"
    kinds = ["labelled"] * bool(made.unlabelled_rows) + ["valid"] * bool(made.rejected_rows)
    return f"It also assumes that the {' and '.join(kinds)} rows, {share} of the input, are a random sample of it."


def _clipping(threshold: Calibration) -> str | None:
    ends = (("below", threshold.min), ("above", threshold.max))
    beyond = " or ".join(f"{side} {end:.15g}" for side, end in ends if end is not None)
    musts = ["be a whole number"] * threshold.whole + [f"never be {beyond}"] * bool(beyond)
    return f"The true value must {', and '.join(musts)}." if musts else None


# Ready-made scores take these from the first predictions that they meet.
_SETTLED_LATER = ("task", "method", "classes")
# What stays the same where each night has a calibration of its own.
_SETTINGS = ("task", "method", "params", "side", "min", "max", "whole")


def calibration_digest(threshold: Calibration) -> str:
    """Made only of what adapting leaves alone, and of nothing that says when or from which file it was calibrated."""
    import hashlib

    content = threshold.changed(scores=[], residuals=[], windows=[], counted=[], series_history=None).to_dict()
    left_out = () if threshold.columns.score_column is None else _SETTLED_LATER
    recipe = {key: content[key] for key in Recipe.__struct_fields__ if key in content and key not in left_out}
    # They may also gain cells, with no rows, for the classes that calibration never saw.
    entries = [entry for entry in content["thresholds"] if entry["n"]]
    cells = [{key: entry.get(key) for key in (*NAMING_KEYS, "n", "rank")} for entry in entries]
    parts = [recipe, cells, content.get("reference"), threshold.provenance.digests]
    if threshold.series_history is not None:
        parts = [threshold.alphas, *(recipe.get(key) for key in _SETTINGS)]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
