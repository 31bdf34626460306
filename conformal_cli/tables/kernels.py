"""Arrow's compute functions, called by name.

Importing `pyarrow.compute` writes 300 docstrings, which is a sixth of a small run. Methods of arrays, such as `cast`
and `take`, import it too, so the common paths call these instead.
"""

from collections.abc import Callable
from typing import Any

import pyarrow as pa
from pyarrow import _compute


def _kernel(name: str, options: Any = None) -> Callable[..., Any]:
    """With a class of `options`, whatever follows the first argument goes to it, as in `pyarrow.compute`."""

    def call(values: Any, *more: Any, **settings: Any) -> Any:
        if options is None:
            return _compute.call_function(name, [values, *more])
        return _compute.call_function(name, [values], options(*more, **settings))

    return call


ascii_is_decimal = _kernel("ascii_is_decimal")
ascii_lower = _kernel("ascii_lower")
ascii_split_whitespace = _kernel("ascii_split_whitespace")
ascii_trim = _kernel("ascii_trim", _compute.TrimOptions)
ascii_trim_whitespace = _kernel("ascii_trim_whitespace")
binary_join = _kernel("binary_join")
coalesce = _kernel("coalesce")
dictionary_encode = _kernel("dictionary_encode", _compute.DictionaryEncodeOptions)
extract_regex = _kernel("extract_regex", _compute.ExtractRegexOptions)
filter = _kernel("filter")
if_else = _kernel("if_else")
index_in = _kernel("index_in", _compute.SetLookupOptions)
is_in = _kernel("is_in", _compute.SetLookupOptions)
is_null = _kernel("is_null")
list_flatten = _kernel("list_flatten")
list_value_length = _kernel("list_value_length")
match_substring_regex = _kernel("match_substring_regex", _compute.MatchSubstringOptions)
not_equal = _kernel("not_equal")
replace_substring = _kernel("replace_substring", _compute.ReplaceSubstringOptions)
replace_substring_regex = _kernel("replace_substring_regex", _compute.ReplaceSubstringOptions)
replace_with_mask = _kernel("replace_with_mask")
split_pattern = _kernel("split_pattern", _compute.SplitPatternOptions)
struct_field = _kernel("struct_field", _compute.StructFieldOptions)
take = _kernel("take")
unique = _kernel("unique")
utf8_trim = _kernel("utf8_trim", _compute.TrimOptions)
utf8_trim_whitespace = _kernel("utf8_trim_whitespace")


def cast(values: Any, kind: pa.DataType, safe: bool = True) -> Any:
    options = _compute.CastOptions.safe(kind) if safe else _compute.CastOptions.unsafe(kind)
    return _compute.call_function("cast", [values], options)


def binary_join_element_wise(*parts: Any, null_handling: str) -> Any:
    return _compute.call_function("binary_join_element_wise", parts, _compute.JoinOptions(null_handling))
