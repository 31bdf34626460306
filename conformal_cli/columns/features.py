"""--features: which columns they are, and which of them hold numbers."""

from collections.abc import Sequence
from functools import partial

import pyarrow as pa

from conformal_cli import limits
from conformal_cli.columns.finder import Finder, split_list
from conformal_cli.errors import UsageError, quoted
from conformal_cli.io.source import Chunk
from conformal_cli.layout import Layout
from conformal_cli.options import require
from conformal_cli.values.arrays import is_text, value_type
from conformal_cli.values.text import parse_numbers


def find_features(finder: Finder, layout: Layout) -> tuple[tuple[str, ...], list[str]]:
    """All of them, and those that are categories. A pattern passes over the columns that have another part."""
    choice = finder.flags.features
    if choice is None:
        return (), []
    by_name = finder.present([choice, *split_list(choice)])
    for name in set(by_name) & set(layout.truth_columns):
        raise UsageError(f"--features names the label {quoted(name)}, which is unknown when predicting. Leave it out")
    # The prediction is a feature in any case.
    features = [name for name in finder.matching(choice, "--features") if name != layout.pred]
    features = [name for name in features if name in by_name or name not in layout.taken]
    require(
        len(features) <= limits.FEATURES, f"--features names {len(features):,} columns; the limit is {limits.FEATURES}"
    )
    for name in features:
        if pa.types.is_nested(finder.source.schema.field(name).type):
            raise finder.error(
                f"the feature {quoted(name)} holds lists or records. Name a plain value in it by its path"
            )
    return tuple(features), _categorical(finder, features)


def _categorical(finder: Finder, features: Sequence[str]) -> list[str]:
    """Booleans, and text in which any row is no number."""
    types = {name: value_type(finder.source.schema.field(name).type) for name in features}
    categorical = {name for name, kind in types.items() if pa.types.is_boolean(kind)}

    def not_numbers(names: Sequence[str], chunk: Chunk) -> set[str]:
        wrong = {name: parse_numbers(chunk.batch.column(name), chunk.decimal)[1] for name in names}
        return {name for name, where in wrong.items() if where is not None and where.any()}

    if text := [name for name, kind in types.items() if is_text(kind)]:
        categorical |= not_numbers(text, finder.source.sample(text))
    if undecided := [name for name in text if name not in categorical]:
        categorical.update(*finder.survey.answers(undecided, partial(not_numbers, undecided)))
    return [name for name in features if name in categorical]
