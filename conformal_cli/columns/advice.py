"""Flags to suggest when no reading fits. The first rows may guide advice, since a person takes the decision."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import permutations

import numpy as np

from conformal_cli import names as known
from conformal_cli.columns.column_types import are_shares
from conformal_cli.columns.find_packed import lists_alongside, packed_columns
from conformal_cli.columns.finder import Finder, joined_list
from conformal_cli.columns.found import Found
from conformal_cli.columns.probabilities import sums_to_one
from conformal_cli.columns.sorted_scores import looks_sorted
from conformal_cli.columns.vectors import paths_to_pairs, unpack_sample
from conformal_cli.core import Array
from conformal_cli.errors import pasted
from conformal_cli.values.keys import keys_of

_MOST_SUGGESTIONS = 3
_MOST_COLUMNS = 2000
_MOST_SPELT_OUT = 30
_PREDICTION_WORDS = re.compile(r"pred(icted|iction)?|hat$|forecast|estimate|fitted|^mean$")


def or_intervals(finder: Finder) -> str:
    """A clause for errors about classes, in a file that could also be a regression."""
    predictions = finder.named(known.ROLES["pred"])
    if not predictions or finder.flags.probs is not None or finder.numbers(predictions[0]) is None:
        return ""
    return f". For intervals around a number, pass --pred {pasted(predictions[0])}"


def _numeric(finder: Finder, taken: Collection[str]) -> dict[str, Array]:
    """The first values of each free column that holds numbers."""
    free = finder.spare({*taken, *finder.source.repeated})[:_MOST_COLUMNS]
    finder.samples(free)
    numbers = {name: finder.numbers(name) for name in free}
    return {name: values for name, values in numbers.items() if values is not None and not np.isnan(values).all()}


def probability_flags(finder: Finder, taken: Collection[str], classes: Sequence[str]) -> list[str]:
    """Ways to name the probabilities. `classes` are the labels or the calibrated classes, as far as they are known."""
    numeric = _numeric(finder, taken)
    options = [*_family_flags(numeric, classes), *_packed_flags(finder, taken, classes)]
    if not options and 0 < len(classes) <= 2:
        fractions = [name for name, values in numeric.items() if are_shares(values) and (values % 1 > 0).any()]
        fractions.sort(key=lambda name: "prob" not in name.lower())
        options = [f"--probs {pasted(name)}" for name in fractions]
    return options[:_MOST_SUGGESTIONS]


def _patterns(numeric: dict[str, Array], class_keys: set[str]) -> dict[str, dict[str, str]]:
    """For each pattern that a name fits, its columns and what `*` stands for in each."""
    families: dict[str, dict[str, str]] = defaultdict(dict)
    for name, key in zip(numeric, keys_of(list(numeric)), strict=True):
        if key in class_keys or are_shares(numeric[name]):
            families["*"][name] = name
        for mark in re.finditer(r"[\W_]", name):
            families[name[: mark.end()] + "*"][name] = name[mark.end() :]
            families["*" + name[mark.start() :]][name] = name[: mark.start()]
    return families


def _family_flags(numeric: dict[str, Array], classes: Sequence[str]) -> list[str]:
    class_keys = set(keys_of(classes))

    def preference(family: tuple[str, dict[str, str]]) -> tuple[bool, int]:
        """Of two patterns for the same columns, take one whose `*` is a class, or else the longer one."""
        pattern, members = family
        return class_keys.isdisjoint(members.values()), -len(pattern)

    options: dict[frozenset[str], str] = {}
    for pattern, members in sorted(_patterns(numeric, class_keys).items(), key=preference):
        columns = frozenset(members)
        if len(columns) < 2 or columns in options:
            continue
        varying_parts = list(members.values())
        names_classes = not class_keys.isdisjoint(keys_of(varying_parts))
        choice = joined_list(members) if pattern == "*" else pattern
        flags = f"--probs {pasted(choice)}"
        if class_keys and not names_classes and len(columns) <= _MOST_SPELT_OUT:
            labels_are_numbers = all(key.isdigit() for key in class_keys)
            flags += _classes_flag(varying_parts if labels_are_numbers else classes, len(columns))
        values = np.stack([numeric[name] for name in members])
        if sums_to_one(values).mean() > 0.5 and are_shares(values):
            options[columns] = flags
        elif "logit" in pattern.lower() or (names_classes and not are_shares(values)):
            options[columns] = f"{flags} --logits"
    return list(options.values())


def _classes_flag(classes: Sequence[str], count: int) -> str:
    return f" --classes {pasted(joined_list(classes))}" if len(classes) == count else ""


def _packed_flags(finder: Finder, taken: Collection[str], classes: Sequence[str]) -> list[str]:
    free = [name for name in finder.names if name not in taken]
    options = []
    for name in packed_columns(finder, free):
        packed = unpack_sample(finder.sample(name))
        flags = f"--probs {pasted(name)}"
        if packed.names is None and len(packed.lengths):
            vector = Found("vector", [name], None, int(packed.lengths.max()))
            flags += _naming_flag(finder, vector, free, classes)
        if are_shares(packed.values):
            options.append(flags)
        elif "logit" in name.lower():
            options.append(f"{flags} --logits")
    return options


def _naming_flag(finder: Finder, vector: Found, free: list[str], classes: Sequence[str]) -> str:
    """The flag that says which class each entry of a vector is, if one is needed and could."""
    if lists := lists_alongside(finder, vector, [name for name in free if name not in vector.columns]):
        return f" --candidates {pasted(lists[0])}"
    if all(key.isdigit() for key in keys_of(classes)) or looks_sorted(finder, vector):
        return ""
    return _classes_flag(classes, vector.count)


def path_flags(finder: Finder) -> list[str]:
    """Ways to name scores that lie deep in a column."""
    if finder.named([known.LIKELIHOODS]):
        return [f"--probs {pasted(f'{known.LIKELIHOODS}.*.0')} --logits"]
    paths = [path for field in finder.source.schema for path in paths_to_pairs(field.name, field.type)]
    return [f"--probs {pasted(path)}" for path in paths[:_MOST_SUGGESTIONS] if path not in finder.names]


def _nearest_first(numeric: dict[str, Array], target: Array) -> list[str]:
    def distance(name: str) -> float:
        return float(np.median(np.nan_to_num(np.abs(numeric[name] - target))))

    return sorted(numeric, key=distance)


def prediction_flags(finder: Finder, taken: Collection[str], label: str | None) -> list[str]:
    """Ways to name a numeric prediction, and the label too where there is none yet."""
    numeric = _numeric(finder, taken)
    by_name = [name for name in numeric if _PREDICTION_WORDS.search(known.plain(name))]
    if label is None:
        pairs = [(truth, name) for name in by_name for truth in _named_inside(name, numeric)]
        return [f"--label {pasted(truth)} --pred {pasted(name)}" for truth, name in pairs][:_MOST_SUGGESTIONS]
    if (truth := finder.numbers(label)) is None:
        return []
    if len(numeric) == 2 and (ends := _ends_around(numeric, truth)):
        return [f"--lower {pasted(ends[0])} --upper {pasted(ends[1])}"]
    likely = by_name or _nearest_first(numeric, truth)
    return [f"--pred {pasted(name)}" for name in likely[:_MOST_SUGGESTIONS]]


def _ends_around(numeric: dict[str, Array], truth: Array) -> tuple[str, str] | None:
    """Two columns that look like the ends of an interval: never crossed, and mostly on either side of the label."""
    for lower, upper in permutations(numeric, 2):
        low, high = numeric[lower], numeric[upper]
        if (low <= high).all() and (low <= truth).mean() > 0.7 and (truth <= high).mean() > 0.7:
            return lower, upper
    return None


def _named_inside(prediction: str, names: Collection[str]) -> list[str]:
    """`days` for `days_hat`."""
    stem = _PREDICTION_WORDS.sub("", known.plain(prediction)).strip("_")
    return [name for name in names if known.plain(name) == stem]


def label_flags(finder: Finder, taken: Collection[str], classes: Sequence[str], pred: str | None) -> list[str]:
    """Columns whose first values are all classes or, for a regression, lie nearest to the prediction."""
    predicted = set(finder.named(known.TOP_CLASS + known.ROLES["pred"]))
    free = [name for name in finder.names if name not in taken and name not in predicted][:_MOST_COLUMNS]
    if pred is not None and (values := finder.numbers(pred)) is not None:
        likely = _nearest_first(_numeric(finder, {*taken, *predicted}), values)
    else:
        class_keys = set(keys_of(classes))
        likely = [name for name in free if (seen := set(finder.distinct(name))) and seen <= class_keys]
    return [f"--label {pasted(name)}" for name in likely[:_MOST_SUGGESTIONS]]
