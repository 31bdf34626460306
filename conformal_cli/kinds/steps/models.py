"""Which models made the rows that a calibration rests on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from conformal_cli import limits
from conformal_cli.columns.finder import Finder
from conformal_cli.columns.models import model_column
from conformal_cli.core import Array
from conformal_cli.errors import DataError, listed, pasted, quoted
from conformal_cli.io.source import Chunk
from conformal_cli.schema.calibration import StoredLayout
from conformal_cli.values.keys import Categories, natural_order

# In a tally, this comes before a model's name.
_MODEL = "rows of model "


def count_models(chunk: Chunk, column: str, labelled: Array | None) -> None:
    """A model whose rows have no labels yet has not been calibrated."""
    models = Categories.of(chunk.batch.column(column))
    counts = (models if labelled is None else models[labelled]).counts()
    _refuse_too_many(chunk.file, column, len(counts))
    chunk.tally.update({_MODEL + value: rows for value, rows in counts.items()})


def with_models(layout: StoredLayout, column: str, tally: Counter[str], name: str) -> StoredLayout:
    values = sorted((key.removeprefix(_MODEL) for key in tally if key.startswith(_MODEL)), key=natural_order)
    _review(name, column, values, layout.by)
    return replace(layout, model=column, model_values=tuple(values))


def review_models(finder: Finder, by: Sequence[str]) -> None:
    """For a command that records nothing."""
    if (column := model_column(finder)) is not None:
        values = finder.survey.distinct(column, enough=limits.MODELS + 1)
        _review(finder.source.name, column, values, by)


def _review(name: str, column: str, values: Sequence[str], by: Sequence[str]) -> None:
    _refuse_too_many(name, column, len(values))
    if len(values) > 1 and column not in by:
        raise DataError(
            f"{name}: {quoted(column)} names several models ({listed(values)}), and one threshold for their mixture "
            f"would hold for none of them. Keep one model's rows, or pass --by {pasted(column)}. If the column does "
            "not say which model made a row, pass --model none"
        )


def _refuse_too_many(name: str, column: str, count: int) -> None:
    if count > limits.MODELS:
        raise DataError(
            f"{name}: {quoted(column)} names more than {limits.MODELS:,} models, which is the most that a threshold "
            "records. Pass --model none"
        )
