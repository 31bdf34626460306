"""Flags that name a column for each of several targets, as `--label A,B --pred P,Q` does."""

import re

from conformal_cli.columns.finder import Finder, split_list
from conformal_cli.names import COVERAGE_IN_NAME, INTERVAL_ENDS, plain
from conformal_cli.options import PROBABILITY_FLAGS, flag_name
from conformal_cli.roles import REGRESSION_ROLES


def listed_columns(finder: Finder, role: str) -> list[str]:
    """The columns of a role's flag, in its order and with any repeats. A column with the very name wins over a list."""
    choice = getattr(finder.flags, role)
    if choice is None:
        return []
    items = [choice] if finder.lookup(choice) is not None else split_list(choice)
    # For a flag, a look-alike would be advised in the place of the whole list.
    purpose = flag_name(role) if len(items) == 1 else f"the list of {flag_name(role)}"
    return [column for item in items for column in finder.matching(item, purpose)]


def names_several(finder: Finder, role: str) -> bool:
    choice = getattr(finder.flags, role) or ""
    return ("," in choice or "*" in choice) and len(listed_columns(finder, role)) > 1


def asks_for_targets(finder: Finder) -> bool:
    flags = finder.flags
    if any(names_several(finder, role.name) for role in REGRESSION_ROLES):
        return True
    # Beside probabilities, or alone, a pattern of labels means a 0/1 column for each class.
    is_pattern = "*" in (flags.label or "") and not any(getattr(flags, role.name) for role in REGRESSION_ROLES)
    if is_pattern or any(getattr(flags, name) for name in PROBABILITY_FLAGS):
        return False
    return names_several(finder, "label")


def interval_suffixes(finder: Finder) -> list[str]:
    """What follows `interval_lower_` in the file's names: a level, a target, or both."""
    prefix = f"{INTERVAL_ENDS[0]}_"
    return [plain(name).removeprefix(prefix) for name in finder.names if plain(name).startswith(prefix)]


def names_with_intervals(finder: Finder) -> list[str]:
    """The plain names that the targets of the file's intervals could have."""
    names = []
    for suffix in interval_suffixes(finder):
        names += [suffix, re.sub(rf"_{COVERAGE_IN_NAME}$", "", suffix)]
    return list(dict.fromkeys(names))
