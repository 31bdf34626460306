"""A name for one calibration, by which its predictions are told from another's."""

import json

from conformal_cli.schema.calibration import NAMING_KEYS, Calibration, Recipe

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
