"""The names of cells: which group, class or cluster each stands for."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property, reduce
from itertools import pairwise, product
from typing import Any

import numpy as np

from conformal_cli import limits
from conformal_cli.core import Array
from conformal_cli.core.limits import CellGrid
from conformal_cli.core.rows import X
from conformal_cli.errors import DataError, listed, quoted
from conformal_cli.schema.calibration import Calibration, Cell, Entry, Recipe
from conformal_cli.values.arrays import texts
from conformal_cli.values.keys import Categories, Spellings, join_key, natural_order, plain_numbers, split_key


def bin_names(edges: Sequence[float]) -> list[str]:
    return [f"[{low:.15g}, {high:.15g})" for low, high in pairwise([-np.inf, *edges, np.inf])]


def groups_of(columns: Sequence[Categories | Array], edges: Sequence[Sequence[float] | None]) -> Categories | None:
    """One category for each combination of the --by columns; numbers are cut at their edges."""

    def categories(column: Categories | Array, cuts: Sequence[float] | None) -> Categories:
        if isinstance(column, Categories):
            return column
        cuts = cuts or []
        codes = np.where(np.isnan(column), len(cuts) + 1, np.searchsorted(cuts, column, side="right"))
        return Categories(codes, texts([*bin_names(cuts), ""]))

    return reduce(Categories.crossed, map(categories, columns, edges)) if columns else None


def recipe_groups(recipe: Recipe, columns: Sequence[Categories | Array]) -> Categories | None:
    return groups_of(columns, [recipe.bins.get(name) for name in recipe.columns.by])


def group_order(key: str) -> list[tuple[float, Any]]:
    """Numbers and bins by value, then text, with missing values last."""
    return [(_as_number(value), (value is None, natural_order(value or ""))) for value in split_key(key, 0)]


def _as_number(value: str | None) -> float:
    """A bin counts as its lower edge, and text as infinite."""
    if value is None or value[0].isalpha():
        return math.inf
    try:
        number = float(value.removeprefix("[").split(", ")[0])
    except ValueError:
        return math.inf
    return math.inf if math.isnan(number) else number


def too_many_cells(by: Sequence[str], count: int) -> DataError:
    return DataError(
        f"--by {listed(by)} makes {count:,} cells or more, past the limit of {limits.CELLS:,}. If it is an id, "
        "group by something coarser; COL:N cuts numbers into N bins"
    )


def describe(cell: Cell) -> str:
    if cell.pooled:
        return "the rare ones together" + (f" ({cell.side} side)" if cell.side is not None else "")
    parts = [f"class {quoted(cell.class_)}"] if cell.class_ is not None else []
    parts += [f"cluster {cell.cluster}"] if cell.cluster is not None else []
    parts += [f"{name}={'(missing)' if value is None else quoted(value)}" for name, value in (cell.group or {}).items()]
    parts += [f"step {cell.step}"] if cell.step is not None else []
    parts += [f"of {cell.history} series"] if cell.history is not None else []
    parts += [f"({cell.side} side)"] if cell.side is not None else []
    return " ".join(parts) or "all rows"


def single_values(cell: Cell) -> list[Cell]:
    """Under --each, the promises that a cell takes part in: that of its class, and of its value in each column."""
    of_class = [] if cell.class_ is None else [Cell(class_=cell.class_, side=cell.side)]
    return of_class + [Cell(group={name: value}, side=cell.side) for name, value in (cell.group or {}).items()]


def promised_values(entries: Iterable[Entry]) -> list[tuple[Cell, list[Entry]]]:
    """Each of the `single_values`, with the entries that it spans."""
    values: dict[str, tuple[Cell, list[Entry]]] = {}
    for entry in entries:
        for value in single_values(entry):
            values.setdefault(repr(value), (value, []))[1].append(entry)
    return list(values.values())


def class_slots(recipe: Recipe) -> Array | None:
    """Each class's place among the cells of one group, if classes have cells of their own."""
    if recipe.clusters:
        return np.array(recipe.clusters)
    return np.arange(len(recipe.classes or ())) if recipe.per_class else None


class Cells(CellGrid):
    """The grid of cells, with the names of its groups and classes."""

    def __init__(self, recipe: Recipe, groups: Sequence[str]) -> None:
        super().__init__(len(groups), class_slots(recipe))
        if self.known > limits.CELLS:
            raise too_many_cells(recipe.columns.by, self.known)
        self.recipe, self.groups = recipe, list(groups)
        self._group_keys = texts(self.groups)
        self._group_places = {key: place for place, key in enumerate(self.groups)}
        self._class_places = {name: place for place, name in enumerate(recipe.classes or ())}

    @classmethod
    def of(cls, threshold: Calibration) -> "Cells":
        own = [entry for entry in threshold.thresholds if not entry.pooled]
        groups = list(dict.fromkeys(_group_key(threshold, entry) for entry in own))
        cells = cls(threshold, groups if threshold.columns.by else [""])
        if threshold.pool_rare:
            cells.pool(np.isin(np.arange(cells.known), [cells.index(entry) for entry in own]))
            cells.covers_unseen = all(entry.threshold < np.inf for entry in threshold.thresholds if entry.pooled)
        return cells

    @classmethod
    def among(cls, recipe: Recipe, groups: Categories | None) -> "Cells":
        """For the groups that occur in these rows or, under --each, every combination of their values."""
        keys = _spelt_alike(groups.counts(), len(recipe.columns.by)) if groups else [""]
        if recipe.each:
            keys = _every_combination(recipe, keys)
        return cls(recipe, sorted(keys, key=group_order))

    def placed(self, rows: X) -> X:
        """Fills in the rows' `first_cells`."""
        rows.first_cells = self.first_cells(recipe_groups(self.recipe, rows.by))
        return rows

    def index(self, cell: Cell) -> int:
        if cell.pooled:
            return self.known
        slot = self._class_places[cell.class_] if cell.class_ is not None else cell.cluster or 0
        return self._group_places[_group_key(self.recipe, cell)] * self.width + slot

    def naming(self, index: int) -> dict[str, Any]:
        """The fields of the `Cell` at this index."""
        if index == self.known:
            return {"pooled": True}
        recipe, (group, slot) = self.recipe, divmod(index, self.width)
        by = recipe.columns.by
        return {
            "group": dict(zip(by, split_key(self.groups[group], len(by)), strict=True)) if by else None,
            "class_": recipe.classes[slot] if recipe.per_class and recipe.classes else None,
            "cluster": slot if recipe.clusters else None,
        }

    def first_cells(self, groups: Categories | None) -> Array | None:
        """Each row's cell, before its class is added."""
        if groups is None:
            return None
        places = Categories(np.arange(len(groups.keys)), groups.keys).places_by_value(self._group_keys, self._spellings)
        return (np.where(places < 0, len(self.groups), places).astype(np.int64) * self.width).take(groups.codes)

    @cached_property
    def _spellings(self) -> list[Spellings]:
        return [Spellings(values) for values in _by_column(self.groups, len(self.recipe.columns.by))]


def _by_column(keys: Iterable[str], count: int) -> list[list[str]]:
    groups = [split_key(key, count) for key in keys]
    return [[group[place] or "" for group in groups] for place in range(count)]


def _spelt_alike(keys: Iterable[str], count: int) -> list[str]:
    """Parts of one input may print a number in two ways, which must not make two groups of it."""
    columns = []
    for values in _by_column(keys, count):
        plain = {value: plain_numbers(value) for value in sorted(set(values))}
        chosen = {number: value for value, number in plain.items()}
        columns.append([chosen[plain[value]] for value in values])
    return list(dict.fromkeys(map(join_key, zip(*columns, strict=True))))


def _every_combination(recipe: Recipe, keys: Sequence[str]) -> list[str]:
    by = recipe.columns.by
    values = [set(column) for column in zip(*(split_key(key, len(by)) for key in keys), strict=True)]
    sizes = [len(own) for own in values] + [len(recipe.classes or ())] * recipe.per_class
    if math.prod(sizes) > limits.PATTERNS:
        raise DataError(
            f"--each {listed(by)} makes {' x '.join(map(str, sizes))} patterns, past the limit of {limits.PATTERNS:,}. "
            "Name fewer or coarser columns, or use --by with --pool-rare"
        )
    return [join_key(combination) for combination in product(*values)]


def _group_key(recipe: Recipe, cell: Cell) -> str:
    return join_key([cell.group[name] for name in recipe.columns.by]) if cell.group else ""
