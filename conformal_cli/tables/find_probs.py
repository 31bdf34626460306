"""Finding the probability columns, and the class that each stands for."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa

from conformal_cli.errors import DataError, listed, quoted
from conformal_cli.records import record
from conformal_cli.tables import names as known
from conformal_cli.tables.arrays import is_number
from conformal_cli.tables.finder import Finder, split_list, wildcard
from conformal_cli.tables.keys import keys_of, natural_order
from conformal_cli.tables.layout import Shape
from conformal_cli.tables.probabilities import sums_to_one
from conformal_cli.tables.vectors import packed_shape, spark_class_names, unpack


@record
class Found:
    """`names` is None where only position tells the `count` classes apart."""

    shape: Shape
    columns: list[str]
    names: list[str] | None
    count: int
    pattern: str | None = None


def top_class_only(finder: Finder, column: str) -> DataError:
    return finder.error(
        f"{quoted(column)} holds only each row's top class, and sets need a probability for every class. Export "
        "them all (predict_proba in scikit-learn, top_k=None in Hugging Face). If it is a number to be given an "
        f"interval, pass --pred {quoted(column)}"
    )


def find_probabilities(finder: Finder, labels: Sequence[str], taken: Collection[str]) -> Found | None:
    """`labels` are class names known so far, as match keys; `taken` are columns that have another part."""
    if finder.flags.probs is not None:
        return _chosen(finder, finder.flags.probs, labels, taken)
    free = [name for name in finder.names if name not in taken]
    families = _families(free)
    wide = [family for family in families if family.count > 1]
    packed = _packed_columns(finder, free, named_only=True)
    if len(wide) + len(packed) > 1:
        choices = [family.pattern or "" for family in wide] + packed
        raise _ambiguous(finder, choices)
    if wide:
        return wide[0]
    if packed:
        return _single_column(finder, packed[0], None)
    if found := _named_as_classes(finder, free, labels) or _unnamed(finder, free):
        return found
    singles = {family.columns[0]: family for family in families}
    lone = [*singles, *(name for name in finder.named(known.SINGLE_PROBABILITY) if name not in taken)]
    lone = lone or _packed_columns(finder, free, named_only=False)
    if len(lone) > 1:
        raise _ambiguous(finder, lone)
    return _single_column(finder, lone[0], singles[lone[0]].names if lone[0] in singles else None) if lone else None


def _ambiguous(finder: Finder, choices: list[str]) -> DataError:
    flags = " or ".join(f"--probs {quoted(choice)}" for choice in choices)
    return finder.error(f"more than one set of columns could be the probabilities. Choose with {flags}")


def family(columns: Sequence[str], pattern: str) -> Found:
    matcher = wildcard(pattern)
    # predict's own p-value columns, and tidymodels' .pred_class, are not classes.
    not_classes = (*known.NOT_CLASSES, "p_value")
    members = {
        name: found[1]
        for name in columns
        if (found := matcher.fullmatch(name))
        and name.lower() not in not_classes
        and (pattern.lower().startswith("p_value") or not name.lower().startswith("p_value_"))
        and (pattern != "p*" or found[1].isdigit())
    }
    return Found("wide", list(members), list(members.values()), len(members), pattern)


def _families(columns: list[str]) -> list[Found]:
    starts = {found[0] for name in columns if (found := re.match(r"\.?[a-z]+_|p(?=\d+$)", name.lower()))}
    patterns = [prefix + "*" for prefix in (*known.PREFIXES, "p") if prefix in starts]
    return [members for pattern in patterns if (members := family(columns, pattern)).count]


def _chosen(finder: Finder, choice: str, labels: Sequence[str], taken: Collection[str]) -> Found:
    columns = finder.matching(choice, "--probs")
    if "*" in choice and len(split_list(choice)) == 1 and finder.lookup(choice) is None:
        found = family([name for name in columns if name not in taken], choice)
    else:
        found = _listed(finder, columns, labels)
    if not found.count:
        raise finder.error(f"no probability column matches {quoted(choice)}")
    return found if found.count > 1 else _single_column(finder, found.columns[0], found.names)


def _listed(finder: Finder, columns: list[str], labels: Sequence[str]) -> Found:
    if finder.source.headerless:
        return Found("wide", columns, None, len(columns))
    if set(keys_of(columns)).isdisjoint(labels):
        first = columns[0].lower()
        stems = [*known.PREFIXES, *known.LOGIT_PREFIXES, *(first[: at.end()] for at in re.finditer("_", first))]
        shared = [stem for stem in stems if all(name.lower().startswith(stem) for name in columns)]
        numbered = all(re.fullmatch(r"[pP]\d+", name) for name in columns)
        # The shortest that leaves a label behind, since class names may have underscores of their own.
        fitting = [
            stem for stem in shared if not set(keys_of([name[len(stem) :] for name in columns])).isdisjoint(labels)
        ]
        cut = len((fitting or shared)[0]) if shared else int(numbered)
        return Found("wide", columns, [name[cut:] for name in columns], len(columns))
    return Found("wide", columns, columns, len(columns))


def _packed_columns(finder: Finder, free: list[str], named_only: bool) -> list[str]:
    def likely(name: str) -> bool:
        return known.plain(name) in known.SINGLE_PROBABILITY + known.SCORES or name.lower().endswith("_probs")

    schema = finder.source.schema
    columns = [name for name in free if (likely(name) or not named_only) and not is_number(schema.field(name).type)]
    packed = [name for name, sample in zip(columns, finder.samples(columns), strict=True) if packed_shape(sample)]
    return packed if named_only else [name for name in packed if _holds_probabilities(finder.samples([name])[0])]


def _holds_probabilities(sample: pa.Array) -> bool:
    values = unpack(sample, packed_shape(sample) or "vector").values
    return not ((values < 0) | (values > 1.001)).any()


def _single_column(finder: Finder, column: str, names: list[str] | None) -> Found:
    sample = finder.samples([finder.unique(column)])[0]
    if (shape := packed_shape(sample)) is None:
        return Found("single", [column], names, 2)
    packed = unpack(sample, shape)
    count = int(np.bincount(packed.lengths).argmax()) if len(sample) else 0
    if count == 1 and packed.names:
        raise top_class_only(finder, column)
    if packed.names:
        names = sorted(filter(None, packed.names.counts()), key=natural_order)
        return Found(shape, [column], names or None, len(names))
    indexed = spark_class_names(finder.source.schema)
    candidates = [indexed.get(name or "", []) for name in (finder.flags.label, "label", "indexedLabel", "prediction")]
    return Found(shape, [column], next((names for names in candidates if names and len(names) == count), None), count)


def _shares(finder: Finder, columns: list[str]) -> list[str]:
    """The columns whose first values mostly lie from 0 to 1 (any numbers, if they are logits)."""
    finder.samples(columns)
    values = {name: finder.numbers(name) for name in columns}
    return [
        name
        for name, sample in values.items()
        if sample is not None
        and (finder.flags.logits or 2 * np.count_nonzero((sample >= 0) & (sample <= 1.001)) >= len(sample))
    ]


def _add_up(finder: Finder, columns: list[str]) -> bool:
    if len(columns) < 2:
        return False
    fine = sums_to_one(np.stack([values for name in columns if (values := finder.numbers(name)) is not None]))
    return 2 * int(fine.sum()) >= len(fine)


def _named_as_classes(finder: Finder, free: list[str], labels: Sequence[str]) -> Found | None:
    wanted = {label.casefold() for label in labels}
    matched = [name for name, key in zip(free, keys_of(free), strict=True) if key.casefold() in wanted]
    if not matched or finder.source.headerless:
        return None
    roles = {"", *known.TOP_CLASS, *known.SCORES, *(name for names in known.ROLES.values() for name in names)}
    # A class too rare to be among the first labels still has a column.
    labelled = set(matched)
    every = _shares(finder, [name for name in free if name in labelled or known.plain(name) not in roles])
    matched = [name for name in every if name in labelled]
    for columns in (every, matched):
        if matched and _add_up(finder, columns):
            return Found("wide", columns, columns, len(columns))
    return Found("wide", matched, matched, len(matched)) if len(matched) > 1 else None


def _unnamed(finder: Finder, free: list[str]) -> Found | None:
    """A file with no header, or with pandas' default 0, 1, 2."""
    if not finder.source.headerless:
        numbered = sorted((name for name in free if name.isascii() and name.isdigit()), key=int)
        whole = len(numbered) > 1 and numbered == [str(place) for place in range(len(numbered))]
        return Found("wide", numbered, numbered, len(numbered)) if whole else None
    columns = _shares(finder, free)
    expected = len(split_list(finder.flags.classes)) if finder.flags.classes else None
    if _add_up(finder, columns) or (len(columns) > 1 and len(columns) == expected):
        return Found("wide", columns, None, len(columns))
    if len(columns) == 1 and (expected == 2 or finder.flags.positive):
        return Found("single", columns, None, 2)
    return None


def check_class_names(finder: Finder, names: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for name, key in zip(names, keys_of(names), strict=True):
        if not key or key in seen:
            problem = f"the classes {listed([seen[key], name])} are one class" if key else "a class has no name"
            raise finder.error(f"{problem}. Rename its column, or choose the columns with --probs")
        seen[key] = name
