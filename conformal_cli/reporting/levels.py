"""One level of a report: its sums as named, ordered slices of figures."""

from collections.abc import Sequence
from typing import Any

from conformal_cli.columns.times import period_name
from conformal_cli.kinds.figures import records, share
from conformal_cli.kinds.measure import Slice, by_example
from conformal_cli.kinds.sums import Sums
from conformal_cli.reporting.evaluator import Evaluator, values_of
from conformal_cli.values.keys import keys_of, split_key


def level_figures(evaluator: Evaluator, alpha: float | None, tables: dict[str, Sums]) -> dict[str, Any]:
    measure = evaluator.measure
    # Either table has every row exactly once.
    every_row = tables["sizes"] if "sizes" in tables else tables["overall"]
    spellings = dict(zip(keys_of(measure.reader.classes), measure.reader.classes, strict=True))

    def slices(name: str) -> list[tuple[str, Slice]]:
        return _by_examples(measure.slices(tables.get(name)), tables.get(by_example(name)))

    def groups(name: str, by: Sequence[str]) -> list[Slice]:
        return [
            {"group": dict(zip(by, split_key(key, len(by)), strict=True)), **figures} for key, figures in slices(name)
        ]

    overall = records(measure.figures(every_row.total()))[0]
    level: dict[str, Any] = {
        "alpha": alpha,
        "overall": _by_examples([("", overall)], tables.get(by_example("overall")))[0][1],
        "classes": [{"class": spellings.get(key, key), **figures} for key, figures in slices("classes") if key],
        "groups": groups("groups", list(evaluator.by)),
        "periods": [
            {"period": period_name(int(key), evaluator.every), **figures} for key, figures in slices("periods")
        ],
    }
    if measure.reader.layout.targets:
        level["targets"] = [{"target": key, **figures} for key, figures in slices("targets")]
    for column in evaluator.each:
        if [column] != list(evaluator.by):
            level["groups"] += groups(values_of(column), [column])
    measure.complete_level(level, tables)
    return level


def _by_examples(slices: list[tuple[str, Slice]], sums: Sums | None) -> list[tuple[str, Slice]]:
    """Under --example, coverage is that of a random row of a random example."""
    if sums is None:
        return slices
    coverage = share("coverage", sums.amount("share"), sums.amount("weight"), sums.amount("squares"))
    figures = {"examples": sums.count("labelled")} | coverage
    by_key = dict(zip(sums.keys.to_pylist(), records(figures), strict=True))
    return [(key, own | by_key.get(key, {})) for key, own in slices]
