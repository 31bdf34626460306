"""Where a threshold came from."""

import hashlib
import re
from collections import Counter
from datetime import UTC, datetime

import pyarrow as pa

from conformal_cli import limits
from conformal_cli.columns.finder import Finder
from conformal_cli.io.locations import display_name
from conformal_cli.kinds.steps.digests import Digester
from conformal_cli.layout import Layout
from conformal_cli.schema.calibration import LabelType, Provenance
from conformal_cli.values.arrays import is_list, is_text, value_type
from conformal_cli.values.keys import match_keys
from conformal_cli.version import __version__

_FIRST_ROWS = 15
_LISTED_INPUTS = 20
_SPELLINGS: dict[LabelType, re.Pattern[str]] = {
    "integer": re.compile(r"0|-?[1-9]\d*"),
    "float": re.compile(r"-?(0|[1-9]\d*)(\.\d+)?"),
    "boolean": re.compile("true|false", re.IGNORECASE),
}


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def first_rows(finder: Finder, layout: Layout) -> str:
    """A digest of the first ids and labels, which pass through `predict` in any format."""
    names = [name for name in (*layout.key, layout.example, *layout.truth_columns[:8]) if name is not None]
    heads = [match_keys(sample.slice(0, _FIRST_ROWS)).to_pylist() for sample in finder.samples(names)]
    return hashlib.sha256(repr(heads).encode()).hexdigest()[:16]


def _usable_share(tally: Counter[str]) -> float | None:
    left_out = tally["unlabelled"] + tally["rejected"]
    return round(1 - left_out / (tally["rows"] + tally["broken"]), 10) if left_out else None


def _label_type(finder: Finder, layout: Layout) -> LabelType | None:
    """Of a classifier's labels. None for text."""
    if layout.label is None or not layout.parts.get("probs"):
        return None
    kind = value_type(finder.source.schema.field(layout.label).type)
    if is_list(kind):
        kind = value_type(kind.value_type)
    if is_text(kind) and finder.source.title == "CSV":
        # The file has no types, so the labels have the one that pandas would give them.
        labels = set(finder.sample(layout.label).cast(pa.string()).drop_null().to_pylist()) - {""}
        return next((name for name, spelling in _SPELLINGS.items() if all(map(spelling.fullmatch, labels))), None)
    tests = {"integer": pa.types.is_integer, "float": pa.types.is_floating, "boolean": pa.types.is_boolean}
    return next((name for name in _SPELLINGS if tests[name](kind)), None)


def _column_order(finder: Finder, layout: Layout) -> list[str]:
    probs = layout.parts.get("probs", ())
    wanted = set(probs)
    as_stored = [name for name in finder.names if name in wanted]
    return [] if tuple(as_stored) == probs else as_stored


def provenance(finder: Finder, layout: Layout, tally: Counter[str]) -> Provenance:
    """`tally` is that of the pass that scored the rows."""
    files = [display_name(name) for name in finder.source.files]
    digests = Digester.of(layout).named(tally["digest"]) if tally["rows"] <= limits.RECOGNISED_ROWS else {}
    return Provenance(
        version=__version__,
        time=now(),
        inputs=files if len(files) <= _LISTED_INPUTS else [finder.source.name],
        rows=tally["rows"],
        unlabelled_rows=tally["unlabelled"],
        rejected_rows=tally["rejected"],
        usable_share=_usable_share(tally),
        label_type=_label_type(finder, layout),
        column_order=_column_order(finder, layout),
        first_rows=first_rows(finder, layout),
        digests=digests,
    )
