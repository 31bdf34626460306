"""From a chunk to typed rows: what a kind's reader must do, and the steps that every reader calls.

A reader holds values to exact contracts only. It notes a fault for each that breaks one, and `Chunk.checked` acts on
the faults.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, Protocol, Self, TypeVar

import numpy as np

from conformal_cli.columns.evidence import note_agreement
from conformal_cli.columns.ids import keys_in, keys_or_places
from conformal_cli.columns.labels import MISSING_REASON
from conformal_cli.columns.probabilities import finite_numbers
from conformal_cli.core import Array
from conformal_cli.core.draws import combine, value_keys
from conformal_cli.core.rows import Rows
from conformal_cli.core.ties import SLACK
from conformal_cli.errors import DataError, counted, listed
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.method import AUTO_METHOD, Method
from conformal_cli.layout import SCORE, WEIGHT, Check, Layout, Role
from conformal_cli.schema.calibration import Recipe
from conformal_cli.values.keys import Categories

Labels = Literal["required", "optional", "unused"]
# What a randomised score's draw follows.
Draws = Literal["id", "output"]
Spec = TypeVar("Spec", bound=Layout, covariant=True)
X = TypeVar("X", bound=Rows, covariant=True)
_CHECKED_KEYS = 1024
_FEWEST_DRAWS = 50


@dataclass(frozen=True, eq=False, repr=False)
class ReaderSettings(Generic[Spec]):
    """The fields of every reader."""

    layout: Spec
    classes: Sequence[str] = ()
    labels: Labels = "unused"
    # Whether a label that the recipe rules out is a fault, as it is at calibration, rather than a miss.
    strict_labels: bool = False
    keyed: bool = False
    draws: Draws | None = None
    breaks_ties: bool = False
    binned: Collection[str] = ()
    # The method's own, and its range of scores.
    checks: Mapping[Role, Check] = field(default_factory=dict)

    @classmethod
    def of(cls, recipe: Recipe, method: Method, layout: Any) -> Self:
        draws = recipe.draws if recipe.randomised else None
        by = zip(layout.by, recipe.columns.by, strict=False)
        return cls(
            layout,
            recipe.classes or (),
            draws="output" if recipe.method == AUTO_METHOD else draws,
            breaks_ties=recipe.breaks_ties,
            binned=tuple(name for name, calibrated_as in by if calibrated_as in recipe.bins),
            checks={SCORE: _within(*method.score_range), **method.checks},
        )

    @property
    def follows_ids(self) -> bool:
        return self.draws == "id" or (self.breaks_ties and self.layout.example is None)

    @property
    def label_columns(self) -> tuple[str, ...]:
        """Those that are to be read."""
        return () if self.labels == "unused" else self.layout.truth_columns


class Reader(Protocol[X]):
    """A frozen dataclass with the fields of `ReaderSettings`, which callers change with `dataclasses.replace`."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def layout(self) -> Layout: ...

    @property
    def draws(self) -> Draws | None: ...

    @property
    def follows_ids(self) -> bool: ...

    def request(self, *others: str | None, passed: Collection[str] = ()) -> Request:
        """What to read for the rows and `others`. Columns `passed` to the output must stay as they are written."""

    def extract(self, chunk: Chunk) -> X:
        """To be called through `Chunk.checked`."""


def shared_request(
    settings: ReaderSettings[Layout], own: Request, others: Collection[str | None], passed: Collection[str]
) -> Request:
    """`own`, with the labels and the columns of `read_role` and `read_shared`."""
    layout = settings.layout
    numeric = {*own.numeric, *layout.roles.values(), *settings.binned}
    repetitive = {*own.repetitive, *(name for name in layout.by if name not in settings.binned)}
    needed = {*(own.columns or ()), *numeric, *settings.label_columns, *layout.by, layout.example, *others, *passed}
    if settings.keyed or settings.follows_ids:
        needed.update(layout.key)
    as_written = {*passed, *others, *repetitive, *layout.key, layout.example}
    return Request({name for name in needed if name is not None}, numeric - as_written, repetitive)


def read_role(settings: ReaderSettings[Layout], chunk: Chunk, role: Role, name: str) -> Array:
    values = finite_numbers(chunk, name)
    for check in checks_of(settings, role):
        chunk.fault(~check.passes(values), name, check.reason)
    return values


def checks_of(settings: ReaderSettings[Layout], role: Role) -> list[Check]:
    return [check for check in (role.check, settings.checks.get(role)) if check is not None]


def read_shared(settings: ReaderSettings[Layout], chunk: Chunk, rows: Rows) -> None:
    """Gives rows that have the model's output their weights, groups, examples and keys."""
    layout = settings.layout
    if settings.follows_ids and layout.key:
        ids = keys_in(chunk, layout.key)
        _refuse_shared_draws(chunk, layout.key, ids)
        if settings.draws == "id":
            rows.draw_keys = ids
        if settings.breaks_ties:
            rows.tie_keys = ids
    if layout.weight is not None:
        rows.weights = read_role(settings, chunk, WEIGHT, layout.weight)
    rows.by = [group_column(chunk, name, name in settings.binned) for name in layout.by]
    if layout.example is not None:
        rows.example = keys_in(chunk, [layout.example])
        if settings.breaks_ties:
            rows.tie_keys = rows.example
    if settings.keyed:
        rows.keys = _keys(chunk, layout, rows)


def _keys(chunk: Chunk, layout: Layout, rows: Rows) -> Array:
    """A row's example, or else its id, or else its place in the input together with the model's output."""
    if rows.example is not None:
        return rows.example
    keys = keys_or_places(chunk, layout.key)
    return keys if layout.key else combine(keys, value_keys(rows.output))


def check_labels(settings: ReaderSettings[Layout], chunk: Chunk, rows: Rows) -> None:
    """Once the rows have their truth."""
    name = settings.label_columns[0]
    if settings.labels == "required":
        chunk.fault(~rows.labelled, name, MISSING_REASON)
    if not chunk.faulty:
        note_agreement(chunk, name, rows)


def group_column(chunk: Chunk, name: str, binned: bool) -> Categories | Array:
    if binned:
        return finite_numbers(chunk, name, optional=True)
    return Categories.of(chunk.batch.column(name))


def _within(least: float, most: float) -> Check:
    reason = f"is outside the range of this method's scores, {least:g} to {most:g}. Name the right --method"
    return Check(lambda scores: (scores >= least) & (scores <= most + SLACK), reason)


def _refuse_shared_draws(chunk: Chunk, key: Sequence[str], keys: Array) -> None:
    """Coverage would rest on a few random numbers, and could be anything."""
    some = keys[:: max(len(keys) // _CHECKED_KEYS, 1)]
    distinct = len(np.unique(some))
    if not chunk.faulty and distinct < _FEWEST_DRAWS and len(some) >= max(4 * distinct, 20):
        raise DataError(
            f"{chunk.file}: {listed(key)} takes only {counted(distinct, 'value')}, but each row needs a random draw of "
            "its own. Name a key that tells rows apart with --id, or pass --id none for larger sets with no draws"
        )
