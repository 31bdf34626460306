"""The rows that `compare` works on, and the refusal of input whose comparison would mislead."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from conformal_cli.columns.ids import count_repeats, dependent_rows, if_independent, present_keys
from conformal_cli.core import Array
from conformal_cli.core.draws import value_keys
from conformal_cli.core.ranks import exact, rows_needed
from conformal_cli.core.rows import Rows
from conformal_cli.errors import DataError, counted, listed
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run, scan
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.plan import Plan
from conformal_cli.kinds.sample import Sample
from conformal_cli.kinds.steps.checking import check_calibration
from conformal_cli.kinds.steps.tuning import calibration_reader, draw_sample
from conformal_cli.kinds.table import kind_of
from conformal_cli.layout import ClassScores, converted
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Recipe
from conformal_cli.values.arrays import texts
from conformal_cli.values.keys import Categories, category_keys, keys_of

_MOST_ROWS = 100_000
_MOST_VALUES = 5_000_000


def compared_rows(plan: Plan, options: CalibrateOptions, run: Run, size: int | None = None) -> tuple[Sample, Array]:
    """A sample of whole ids, and the number of each row's id, rising from 0. A row with no id is its own unit."""
    source, recipe = plan.finder.source, plan.recipe
    key = recipe.columns.key
    reader = calibration_reader(plan, keyed=True)
    repeats = _repeats(source, key, run) if key else 0
    if repeats and options.delta:
        raise dependent_rows(source.name, key, repeats, "--delta", joined=bool(source.join.key))
    if repeats and set(key) <= set(recipe.columns.by):
        # Each id has a threshold of its own, so it needs rows on both sides.
        reader = replace(reader, layout=reader.layout.with_key(()))
    sample = draw_sample(source, reader, recipe.seed, 1.0, size or _size(plan), run)
    rows = sample.rows
    check_calibration(source.name, recipe, [rows], run)
    # The sample is in the order of its draws, so an id's rows stand together.
    units = np.cumsum(np.append(False, rows.keys[1:] != rows.keys[:-1]))[: rows.count]
    count = len(np.unique(units))
    needed = 6 * _rows_needed(options)
    if sample.labelled_in_all < needed:
        raise DataError(f"{source.name}: {needed:,} labelled rows are needed to compare, but there are {rows.count:,}")
    if count < needed:
        ids = f"values of {listed(key)}" if repeats else "rows"
        remedy = f"Add rows or, {if_independent(bool(source.join.key))}" if repeats else "Raise --alpha"
        raise DataError(
            f"{source.name}: {needed:,} {ids} are needed to compare, but the sample has {count:,}. {remedy}"
        )
    return sample, units


def paired_rows(plans: Sequence[Plan], options: CalibrateOptions, run: Run) -> list[tuple[Sample, Array]]:
    """The same ids of two models. Draws follow the id, so equal files give equal samples and splits."""
    first, second = (plan.finder.source.name for plan in plans)
    for plan in plans:
        if not plan.recipe.columns.key:
            raise plan.finder.error(
                "--against pairs the rows of two models by id, but there is none. Name it with --id COL"
            )
    if kind_of(plans[0].recipe) is not kind_of(plans[1].recipe):
        raise DataError(f"{first} and {second} hold different kinds of model output, which cannot be compared")
    samples = [compared_rows(plan, options, run, min(map(_size, plans))) for plan in plans]
    (ours, _), (theirs, _) = samples
    if ours.labelled_in_all != theirs.labelled_in_all or not np.array_equal(ours.rows.keys, theirs.rows.keys):
        raise DataError(
            f"{first} and {second} do not have the same ids ({ours.labelled_in_all:,} and {theirs.labelled_in_all:,} "
            "labelled rows). Give both models' scores for the same rows"
        )
    labels = [
        _labels_by_unit(plan.recipe, sample.rows, units) for plan, (sample, units) in zip(plans, samples, strict=True)
    ]
    if differing := int(np.count_nonzero(labels[0] != labels[1])):
        raise DataError(
            f"the labels in {first} and {second} differ for {counted(differing, 'id')}, so they are not the same "
            "rows. Check --id and --label"
        )
    return samples


def _labels_by_unit(recipe: Recipe, rows: Rows, units: Array) -> Array:
    """A digest that is the same whatever order a model has its classes in."""
    keys = (
        np.zeros(rows.count, np.uint64) if converted(recipe.columns, ClassScores).has_lists else value_keys(rows.label)
    )
    if recipe.classes:
        # Labels with no column all get the last key.
        names = Categories(
            np.where(rows.label < 0, len(recipe.classes), rows.label), texts([*keys_of(recipe.classes), ""])
        )
        keys = category_keys(names)
    digests = np.zeros(units[-1] + 1, np.uint64)
    np.add.at(digests, units, keys)
    return digests


def _size(plan: Plan) -> int:
    return min(_MOST_ROWS, _MOST_VALUES // len(plan.recipe.classes or [""]))


def _rows_needed(options: CalibrateOptions) -> int:
    return rows_needed(exact(min(options.alpha)), options.delta)


def _repeats(source: Source, key: tuple[str, ...], run: Run) -> int:
    """How many rows repeat an id. Files that share ids are refused, since they may be two models' scores."""

    def read(chunk: Chunk) -> tuple[int, Array]:
        return chunk.part, present_keys(chunk, key)

    by_file: dict[int, list[Array]] = {}
    for part, keys in scan(source, Request(key), read, run.preliminary()):
        by_file.setdefault(part, []).append(keys)
    repeats = count_repeats([keys for chunks in by_file.values() for keys in chunks])
    if repeats and len(by_file) > 1 and (shared := repeats - sum(map(count_repeats, by_file.values()))):
        raise DataError(
            f"{source.name}: {counted(shared, 'row')} have the {listed(key)} of a row in another file, and compare "
            "pools its files. If they are different models, name one with --against; if they are different rows "
            "of one model, pass --id none"
        )
    return repeats


def refuse_starved_groups(name: str, by: tuple[str, ...], groups: Categories, options: CalibrateOptions) -> None:
    sizes = np.bincount(groups.codes)
    needed = 2 * _rows_needed(options)
    if sizes.max() < needed:
        raise DataError(
            f"{name}: {needed:,} rows are needed in a group to compare, but --by {listed(by)} makes "
            f"{np.count_nonzero(sizes):,} groups of at most {sizes.max():,}. If it is an id, group by something "
            "coarser; COL:N makes N bins"
        )
