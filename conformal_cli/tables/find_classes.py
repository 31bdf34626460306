"""Naming the classes at calibration, and matching a later file's columns to those names."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from conformal_cli import limits
from conformal_cli.errors import counted, listed, quoted
from conformal_cli.tables import names as known
from conformal_cli.tables.find_probs import Found, check_class_names, family, find_probabilities
from conformal_cli.tables.finder import Finder, split_list
from conformal_cli.tables.keys import keys_of
from conformal_cli.tables.layout import Layout
from conformal_cli.tables.vectors import spark_class_names

NEGATIVES = {"1": ("0", "-1"), "true": ("false",)}


def given_classes(finder: Finder) -> list[str] | None:
    return split_list(finder.flags.classes) if finder.flags.classes is not None else None


def _positions(count: int) -> list[str]:
    return [str(place) for place in range(count)]


def _file_order(finder: Finder, found: Found) -> list[str] | None:
    """The class of each column or entry, after --classes; None if nothing names them."""
    if found.count > limits.CLASSES:
        raise finder.error(f"{found.count:,} classes are past the limit of {limits.CLASSES:,}. Merge the rarest")
    if (given := given_classes(finder)) is None:
        return found.names
    if len(given) != found.count and found.count:
        raise finder.error(
            f"--classes has {counted(len(given), 'name')} for {counted(found.count, 'probability value')}"
        )
    if found.names is None or set(keys_of(given)) != set(keys_of(found.names)):
        if found.shape == "pairs" and found.names:
            raise finder.error(f"--classes differs from the names in the file, {listed(found.names)}. Leave it out")
        if found.names and sorted(found.names) == sorted(_positions(found.count)):
            return [given[int(name)] for name in found.names]
        return given
    return found.names


def _placed(layout: Layout, finder: Finder, found: Found, order: Sequence[str], classes: Sequence[str]) -> Layout:
    columns = [finder.unique(name) for name in found.columns]
    check_class_names(finder, order)
    if found.shape == "wide":
        by_key = dict(zip(keys_of(order), columns, strict=True))
        columns = [by_key[key] for key in keys_of(classes)]
    unnamed = found.shape != "wide" or found.names is None or list(order) != found.names
    return replace(
        layout,
        shape=found.shape,
        probs=tuple(columns),
        pattern=found.pattern,
        order=tuple(order) if unnamed else (),
        positive=order[-1] if found.shape == "single" else layout.positive,
    )


def name_classes(finder: Finder, layout: Layout, found: Found, labels: Sequence[str]) -> tuple[Layout, list[str]]:
    """`labels` are the distinct labels seen, as match keys."""
    layout = replace(layout, logits=finder.flags.logits)
    if found.shape == "single":
        pair = binary_classes(finder, found, labels)
        return _placed(layout, finder, found, pair, pair), pair
    order = _file_order(finder, found)
    positional = bool(labels) and set(labels) <= set(_positions(found.count))
    if order is None and not positional and labels:
        raise finder.error(
            f"the {found.count} probabilities have no class names. Give them in order, such as "
            f"--classes {','.join(sorted(labels)[:3])},..."
        )
    if order is None:
        order, by_position = _positions(found.count), True
    else:
        indexed = spark_class_names(finder.source.schema).get(layout.label or "") == order
        unnamed = found.names is None or found.shape == "vector" or order != found.names
        by_position = positional and (indexed or (unnamed and not any(key.isdigit() for key in keys_of(order))))
    if found.pattern and not found.columns[0].startswith(found.pattern.split("*")[0].lower()):
        found = replace(found, names=(order := _spelt_as_labels(order, labels)))
    classes = order
    if found.shape == "wide" and not by_position and found.names and (given := given_classes(finder)):
        classes = given
    return _placed(replace(layout, label_is_position=by_position), finder, found, order, classes), classes


def _spelt_as_labels(names: list[str], labels: Sequence[str]) -> list[str]:
    """A header such as P_CAT has lost its letter case, so the labels supply it."""
    spellings = {label.casefold(): label for label in labels}
    if len(spellings) < len(labels) or len({name.casefold() for name in names}) < len(names):
        return names
    styles = (style for style in (str, str.lower, str.upper, str.title) if set(labels) <= set(map(style, names)))
    style = next(styles, str) if labels else str
    return [spellings.get(name.casefold(), style(name)) for name in names]


def positive_class(finder: Finder, found: Found | None, labels: Sequence[str]) -> str:
    if finder.flags.positive is not None:
        return keys_of([finder.flags.positive])[0]
    if (given := given_classes(finder)) and len(given) == 2:
        return keys_of(given)[1]
    if found and found.shape == "single" and found.names and (name := keys_of(found.names)[0]) in labels:
        return name
    for positive, negatives in NEGATIVES.items():
        if set(labels) <= {positive, *negatives}:
            return positive
    subject = f"that {quoted(found.columns[0])} speaks of" if found and found.shape == "single" else "is the positive"
    raise finder.error(f"the labels are {listed(labels)}. Say which class {subject} with --positive CLASS")


def binary_classes(finder: Finder, found: Found, labels: Sequence[str]) -> list[str]:
    """The negative class, then the one that the column speaks of."""
    names = keys_of(given_classes(finder) or labels)
    if len(names) > 2:
        raise finder.error(
            f"{quoted(found.columns[0])} is one probability, but there are more than two classes ({listed(names)}). "
            "A file that holds only each row's top class cannot give sets: export a probability for every class"
        )
    positive = positive_class(finder, found, labels)
    others = [name for name in names if name != positive] or [*NEGATIVES.get(positive, ())][:1]
    if len(others) != 1:
        raise finder.error(
            f"the labels are {listed(names)} and the positive class is {quoted(positive)}. "
            "Name both classes with --classes NEGATIVE,POSITIVE"
        )
    return [others[0], positive]


def locate_classes(finder: Finder, layout: Layout, classes: Sequence[str], taken: Collection[str]) -> Layout:
    """`layout` with this file's probability columns, which must be those of exactly the calibrated classes."""
    flags, before = finder.flags, finder.remembered
    overridden = flags.probs is not None or flags.classes is not None or flags.positive is not None
    columns = [name for name in map(finder.lookup, before.probs) if name is not None]
    same = bool(columns) and len(columns) == len(before.probs) and not overridden
    # An empty sample says nothing of a packed column's shape.
    if same and (before.shape in ("wide", "single") or not len(finder.samples(columns)[0])):
        if (
            before.pattern
            and len(classes) > 1
            and (new := set(family(finder.names, before.pattern).columns) - {*columns, *taken})
        ):
            raise finder.error(
                f"the class columns {listed(sorted(new))} are new since calibration. Calibrate on this model's "
                "output or, if they are not classes, choose the columns with --probs"
            )
        return replace(layout, probs=tuple(columns), logits=before.logits or flags.logits)
    if same:
        finder = Finder(finder.source, replace(flags, probs=columns[0].replace(",", "\\,")))
    found = find_probabilities(finder, keys_of(layout.order or classes), taken)
    if found is None:
        hint = " (with --logits for logits)" if any(n.startswith(known.LOGIT_PREFIXES) for n in finder.names) else ""
        raise finder.error(
            f"no columns hold the class probabilities (they were {listed(layout.probs, 4)} at calibration). "
            f"Name them with --probs{hint}"
        )
    logits = flags.logits or (layout.logits and (set(found.columns) == set(columns) or finder.source.headerless))
    order = _later_order(finder, layout, found, classes)
    return _placed(replace(layout, logits=logits), finder, found, order, classes)


def _later_order(finder: Finder, layout: Layout, found: Found, classes: Sequence[str]) -> list[str]:
    expected = list(layout.order or classes)
    keys = keys_of(expected)
    if found.shape == "single" and len(classes) == 1:
        return list(classes)
    if found.shape == "single":
        named = keys_of(found.names)[0] if found.names and layout.shape == "single" else None
        positive = finder.flags.positive or (named if named in keys else layout.positive)
        key = keys_of([positive])[0] if positive else positive_class(finder, None, keys) if not found.names else ""
        if len(expected) == 2 and key in keys:
            return expected if key == keys[1] else expected[::-1]
        order = found.names or []
    else:
        order = _file_order(finder, found) or []
        unnamed = not order or (order == _positions(found.count) and set(order) != set(keys))
        by_position = layout.order and layout.shape in ("wide", "vector")
        if unnamed and found.count in (0, len(keys)) and (by_position or set(keys) == set(_positions(len(keys)))):
            return expected if by_position else _positions(len(keys))
        if unnamed:
            raise finder.error(
                f"the {found.count} probabilities have no class names, and classes are never matched by position. "
                f"Name them in the file's order with --classes; the threshold has {listed(expected)}"
            )
    own = keys_of(order)
    if set(own) != set(keys) and len({key.casefold() for key in keys}) == len(keys):
        spelling = {key.casefold(): key for key in keys}
        own = [spelling.get(key.casefold(), key) for key in own]
    missing, new = sorted(set(keys) - set(own)), sorted(set(own) - set(keys))
    if missing or new:
        problems = [f"there is no probability for the class {listed(missing)}"] if missing else []
        problems += [f"the class {listed(new)} is new since calibration"] if new else []
        raise finder.error(f"{' and '.join(problems)}. Calibrate on this model's output, or correct --probs")
    return own
