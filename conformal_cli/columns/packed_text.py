"""Taking apart text cells that hold several probabilities, in JSON or in Python's spelling as pandas saves it."""

import ast
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.columns.log_probabilities import from_logs
from conformal_cli.core import Array
from conformal_cli.layout import Shape
from conformal_cli.values.arrays import blank, holds_any, list_parts, matches, replaced, texts, to_arrow
from conformal_cli.values.text import parse_numbers

NAME_FIELDS = ("label", "class", "name", "key", "token")
SCORE_FIELDS = ("score", "prob", "probability", "value")
LOG_FIELD = "logprob"

# In brackets as JSON and NumPy print it, or in braces as PostgreSQL does.
_NUMBER_LIST = re.compile(r"[\[{]\s*[-.0-9].*[\]}]", re.DOTALL)
_AROUND_NUMBER = " \t\r\n'\""
_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_NUMBER = r"[-+.0-9][-+.0-9eE]*|null|None|NaN|nan"
# One `"cat": 0.7` of an object that is keyed by class. Python also has keys with no quotes, such as 0 and True.
_ENTRY = rf"({_QUOTED}|[-.\w]+)\s*:\s*({_NUMBER})\s*"
_KEYED_BY_CLASS = rf"^\s*\{{\s*{_ENTRY}(?:,\s*{_ENTRY})*\}}\s*$"


def _field(names: str, value: str) -> str:
    """The pattern of an object's field that has one of `names`."""
    return rf"""['"](?:{names})['"]\s*:\s*{value}"""


_PAIR_NAME = _field("|".join(NAME_FIELDS), rf"(?P<text>{_QUOTED}|[^,}}]+)")
_PAIR_SCORE = _field("|".join(SCORE_FIELDS), r"(?P<text>[^,}]+)")
_PAIR_LOG = _field(LOG_FIELD, r"(?P<text>[^,}]+)")
_TO_CLOSING_BRACE = rf"""((?:{_QUOTED}|[^'"}}])*\}})"""
# A noncharacter.
_PAIR_END = "\ufdd0"
# pandas prints the lists in a Spark vector as array([...]).
_LIST_FIELD = r"(?:array\()?\[\s*(?P<text>[^\]]*)\]"
_SPARK_TYPE = _field("type", r"(?P<text>[01])")
_SPARK_SIZE = _field("size", r"(?P<text>[0-9]{1,9})\b")
_SPARK_INDICES = _field("indices", _LIST_FIELD)
_SPARK_VALUES = _field("values", _LIST_FIELD)


def cell_shape(cell: str) -> Shape | None:
    if is_keyed_cell(cell):
        return "pairs"
    if is_spark_cell(cell) or _NUMBER_LIST.fullmatch(cell):
        return "vector"
    if cell.startswith("[") and cell.endswith("]") and "{" in cell:
        return "pairs"
    return None


def is_keyed_cell(cell: str) -> bool:
    return cell.startswith("{") and bool(matches(texts([cell]), _KEYED_BY_CLASS)[0])


def is_spark_cell(cell: str) -> bool:
    return cell.startswith("{") and all(re.search(field, cell) for field in (_SPARK_TYPE, _SPARK_VALUES))


def split_numbers(cells: pa.Array) -> pa.Array:
    """A list of texts for each cell."""
    inner = pc.ascii_trim(cells, "[]{}" + _AROUND_NUMBER)
    # Splitting an empty text would give one item rather than none.
    inner = _null_where(blank(inner), inner)
    if not holds_any(inner, b","):
        return pc.ascii_split_whitespace(inner)
    parts = pc.split_pattern(inner, ",")
    return pa.ListArray.from_arrays(parts.offsets, pc.ascii_trim(parts.values, _AROUND_NUMBER))


def _null_where(where: Array, cells: pa.Array) -> pa.Array:
    return pc.if_else(to_arrow(where), pa.nulls(len(cells), pa.string()), cells) if where.any() else cells


def are_number_lists(cells: pa.Array) -> bool:
    """Whether every cell that is not empty is such as [3, 14]."""
    return bool((matches(cells, r"^\s*\[[-.,\d\s]*\]\s*$") | blank(cells)).all())


def spark_vectors(cells: pa.Array) -> pa.Array:
    """The struct that Spark stores. Any other cell is taken for a dense list, so that it spoils no row but its own."""
    values = pc.coalesce(_extracted(cells, _SPARK_VALUES), cells)
    fields = {
        "type": pc.cast(_extracted(cells, _SPARK_TYPE), pa.int64()),
        "size": pc.cast(_extracted(cells, _SPARK_SIZE), pa.int64()),
        "indices": split_numbers(_extracted(cells, _SPARK_INDICES)),
        "values": split_numbers(values),
    }
    return pa.StructArray.from_arrays(list(fields.values()), names=list(fields))


def split_pairs(cells: pa.Array) -> tuple[Array, pa.Array, Array, bool]:
    """The number of pairs in each cell, the names and scores of them all, and whether those stood as logarithms."""
    cells = _null_where(matches(cells, r"^\s*(\[\s*\]|\{\s*\})\s*$"), cells)
    cells = _keyed_as_pairs(cells)
    counts, pairs = list_parts(pc.split_pattern(cells, "},"))
    scores, were_logs = _pair_scores(pairs)
    if np.isnan(scores).any():
        # That quick cut also falls inside a token such as "},", and leaves a part with no score.
        marked = pc.replace_substring_regex(cells, _TO_CLOSING_BRACE, rf"\1{_PAIR_END}")
        counts, pairs = list_parts(pc.split_pattern(marked, f"{_PAIR_END},"))
        scores, were_logs = _pair_scores(pairs)
    names = pc.dictionary_encode(_extracted(pairs, _PAIR_NAME))
    spellings = texts([_unquoted(name) for name in names.dictionary.to_pylist()])
    return counts, pa.DictionaryArray.from_arrays(names.indices, spellings), scores, were_logs


def _pair_scores(pairs: pa.Array) -> tuple[Array, bool]:
    scores, _ = parse_numbers(_extracted(pairs, _PAIR_SCORE))
    unscored = np.isnan(scores)
    if not unscored.any():
        return scores, False
    logs, _ = parse_numbers(_extracted(pairs, _PAIR_LOG))
    return np.where(unscored, from_logs(logs), scores), not np.isnan(logs[unscored]).all()


def _keyed_as_pairs(cells: pa.Array) -> pa.Array:
    """Rewrites each `"cat": 0.7` as `{"label": "cat", "score": 0.7}`."""
    keyed = matches(cells, _KEYED_BY_CLASS)
    if not keyed.any():
        return cells
    pairs = pc.replace_substring_regex(pc.filter(cells, to_arrow(keyed)), _ENTRY, r'{"label":\1,"score":\2}')
    return replaced(cells, keyed, pairs)


def _extracted(cells: pa.Array, pattern: str) -> pa.Array:
    """The group `text` of the pattern; null where a cell does not match."""
    return pc.struct_field(pc.extract_regex(cells, pattern), "text")


def _unquoted(name: str) -> str:
    if not re.fullmatch(_QUOTED, name):
        return name
    read = json.loads if name.startswith('"') else ast.literal_eval
    try:
        return str(read(name))
    except (ValueError, SyntaxError):
        # A backslash that starts no escape is part of the name.
        return name[1:-1]
