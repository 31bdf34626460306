"""Finding one column: by its flag, by what the threshold remembers, or by a common name."""

import re
from collections.abc import Collection, Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from conformal_cli import limits
from conformal_cli.columns.column_types import fits_role, sample_numbers
from conformal_cli.columns.survey import Survey
from conformal_cli.core import Array
from conformal_cli.errors import DataError, listed, pasted, quoted
from conformal_cli.layout import Layout
from conformal_cli.names import ROLES, is_index, plain
from conformal_cli.options import ColumnOptions, flag_name, require
from conformal_cli.sources.scan import Run
from conformal_cli.sources.source import Source
from conformal_cli.values.keys import Categories
from conformal_cli.values.paths import NoPath, Path

NO_KEY = "none"
_MOST_LISTED = 16
_MOST_SUGGESTIONS = 3
_MOST_LOOK_ALIKES = 20
_LEAST_LIKENESS = 0.7
# The roles that a threshold remembers by the name of one column, and that one column cannot share.
_SINGLE_ROLES = ("label", "candidates", "pred", "sigma", "lower", "upper", "score_column", "weight")
_CENTRE_AND_ENDS = ("pred", "lower", "upper")


def split_list(text: str) -> list[str]:
    r"""A comma list, in which `\,` is a comma."""
    return [item.strip().replace("\\,", ",") for item in re.split(r"(?<!\\),", text)]


def joined_list(items: Iterable[str]) -> str:
    """The inverse of `split_list`."""
    return ",".join(item.replace(",", "\\,") for item in items)


def choices(flag: str, values: Iterable[str]) -> str:
    return " or ".join(f"{flag} {pasted(value)}" for value in values)


def wildcard(pattern: str) -> re.Pattern[str]:
    """Only `*` is special, since class names may hold brackets. Group 1 is the part that varies."""
    prefix, *middle, suffix = map(re.escape, pattern.split("*"))
    varying = ".*".join(["", *middle, ""])
    return re.compile(f"{prefix}({varying}){suffix}", re.IGNORECASE | re.DOTALL)


class Finder:
    def __init__(
        self, source: Source, flags: ColumnOptions, remembered: Layout | None = None, run: Run | None = None
    ) -> None:
        """`run` lets the survey read the whole source, which must then be one that can be read again."""
        self.source = source
        self.flags = flags
        self.survey = Survey(source, run)
        self.names: list[str] = source.schema.names
        self._exact_names = set(self.names)
        self._samples: dict[str, pa.Array] = {}
        self._calibrated = remembered or Layout()
        # With no header, the remembered names are positions, which mean nothing in a file of another width.
        width = len(self.names) - source.joined_columns
        names_apply = self._calibrated.headerless_width in (None, width)
        self.remembered = self._calibrated if names_apply else Layout()

    @cached_property
    def _by_plain_name(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for name in self.names:
            spellings.setdefault(plain(name), []).append(name)
        return spellings

    def with_flags(self, **changes: Any) -> "Finder":
        changed = copy(self)
        changed.flags = replace(self.flags, **changes)
        return changed

    def error(self, problem: str) -> DataError:
        header = " (it has no header; if it does, pass --header)" if self.source.headerless else ""
        if len(self.names) <= _MOST_LISTED:
            names = listed(self.names, _MOST_LISTED)
        else:
            # Both ends, since labels and predictions tend to follow the features.
            half = _MOST_LISTED // 2
            names = f"{listed(self.names[:half], half)}, ..., {listed(self.names[-half:], half)}"
        return DataError(f"{self.source.name}: {problem}. Its columns{header} are {names}")

    def unique(self, name: str) -> str:
        if name in self.source.repeated:
            raise self.error(
                f"more than one column is named {quoted(name)}. Rename or drop one; if the header has several lines, "
                "join them into one"
            )
        return name

    def lookup(self, name: str) -> str | None:
        """The column of this name, in any letter case."""
        if name in self._exact_names:
            return self.unique(name)
        spellings = self._by_plain_name.get(plain(name), [])
        return self.unique(spellings[0]) if len(spellings) == 1 else None

    def present(self, names: Iterable[str | None]) -> list[str]:
        """Those of the names that are columns, as this file spells them."""
        columns = (self.lookup(name) for name in names if name is not None)
        return [column for column in columns if column is not None]

    def column(self, name: str, flag: str) -> str:
        """`flag` may also be a phrase that says what the column is needed for."""
        if (column := self.lookup(name)) is not None:
            return column
        problem = f"there is no column {quoted(name)} for {flag}"
        self._refuse_wrong_path(name, flag)
        if flag.startswith("--"):
            role = flag.removeprefix("--").replace("-", "_")
            if likely := self._suggestions(role, self.resembling(name)):
                problem += f". Try {choices(flag, likely)}"
        raise self.error(problem)

    def _refuse_wrong_path(self, name: str, flag: str) -> None:
        try:
            Path.parse(name, self.source.schema)
        except NoPath as error:
            raise self.error(f"the path for {flag} leads nowhere: {error}. Correct it") from None

    def resembling(self, name: str) -> list[str]:
        """For advice only: the columns whose names are nearest."""
        from difflib import get_close_matches

        return self.named(get_close_matches(plain(name), self._by_plain_name, _MOST_LOOK_ALIKES, _LEAST_LIKENESS))

    def _suggestions(self, role: str, likely: Sequence[str], taken: Collection[str] = ()) -> list[str]:
        """The first few of the `likely` columns that are of a type to play the role."""
        if role == "candidates":
            # Few columns hold lists of names, so any that does is worth offering.
            likely = [*likely, *self.names]
        if role == "label" and (self._calibrated.pred or self._calibrated.lower):
            # The label of a regression is a number, as its prediction is.
            role = "pred"
        names = [name for name in dict.fromkeys(likely) if name not in taken and name not in self.source.repeated]
        if role in _SINGLE_ROLES:
            names = [name for name in names if not is_index(name)]
        samples = zip(names, self.samples(names), strict=True)
        fitting = [name for name, sample in samples if fits_role(sample, self.source.decimal, role)]
        return fitting[:_MOST_SUGGESTIONS]

    def _stand_ins(self, role: str, likely: Sequence[str]) -> str:
        """The flags to try for a column that is missing. One that calibration used for another role is left out."""
        others = [getattr(self.remembered, other) for other in _SINGLE_ROLES if other != role]
        taken = set(self.present([*others, *self.remembered.probs, *self._model_output(role)]))
        columns = self._suggestions(role, likely, taken)
        return choices(flag_name(role), columns) or f"{flag_name(role)} COL"

    def _items(self, choice: str) -> list[str]:
        """The items of a comma list, unless the whole text is a column's name."""
        return [choice] if self.lookup(choice) is not None else split_list(choice)

    def matching(self, choice: str, flag: str) -> list[str]:
        """The columns of a name, a pattern, or a comma list of them."""
        columns = []
        for item in self._items(choice):
            if "*" not in item or self.lookup(item) is not None:
                columns.append(self.column(item, flag))
            elif matched := list(filter(wildcard(item).fullmatch, self.names)):
                columns += matched
            else:
                self._refuse_wrong_path(item, flag)
                raise self.error(f"no column matches {quoted(item)} for {flag}")
        return list(dict.fromkeys(columns))

    def spare(self, taken: Collection[str | None]) -> list[str]:
        """The columns that could still hold a model's output or a label. An index never does."""
        return [name for name in self.names if name not in taken and not is_index(name)]

    def named(self, candidates: Iterable[str]) -> list[str]:
        return [name for candidate in candidates for name in self._by_plain_name.get(candidate, [])]

    def role(self, role: str, common: Sequence[str] | None = None) -> str | None:
        """A common name never stands in for a column that calibration used: it may be another model's."""
        flag = flag_name(role)
        if (given := getattr(self.flags, role)) is not None:
            return self.column(given, flag)
        remembered = self.present([getattr(self.remembered, role)])
        if remembered and remembered[0] not in self._model_output(role):
            return remembered[0]
        if common is None:
            common = ROLES.get(role, ())
        candidates = [name for name in self.named(common) if name not in self._model_output(role)]
        used = getattr(self._calibrated, role)
        if candidates and used is not None:
            raise self.error(
                f"calibration used the column {quoted(used)}, which is missing. If another holds the same thing, "
                f"say so with {self._stand_ins(role, [*self.resembling(used), *candidates])}"
            )
        if len(candidates) > 1:
            raise self.ambiguous(flag, candidates)
        return self.unique(candidates[0]) if candidates else None

    def _model_output(self, role: str) -> list[str]:
        """Columns that are known to hold the model's output, and so cannot be the label, whatever their names."""
        if role != "label":
            return []
        # At calibration, a flag that names the label gets a refusal of its own.
        flags = self.flags if self.remembered.label is not None else ColumnOptions()
        return self.present(getattr(flags, name) or getattr(self.remembered, name) for name in _CENTRE_AND_ENDS)

    def key(self) -> tuple[str, ...]:
        """The columns that tell rows apart: those of --id, else those remembered, else one named id."""
        if self.flags.id:
            return tuple(column for column, _ in self.key_pairs())
        if self.remembered.key:
            columns = self.present(self.remembered.key)
            return tuple(columns) if len(columns) == len(self.remembered.key) else ()
        candidates = self.named(ROLES["id"])
        if len(candidates) > 1:
            raise self.ambiguous("--id", candidates)
        return tuple(map(self.unique, candidates))

    def key_pairs(self) -> list[tuple[str, str | None]]:
        """Each column of --id, with its name in the truth file where the flag gives one."""
        if self.flags.id == (NO_KEY,) and self.lookup(NO_KEY) is None:
            return []
        pairs: dict[str, str | None] = {}
        for choice in self.flags.id:
            for item in self._items(choice):
                name, equals, name_in_truth = item.partition("=")
                if equals and self.lookup(item) is None:
                    pairs[self.column(name.strip(), "--id")] = name_in_truth.strip()
                else:
                    pairs[self.column(item, "--id")] = None
        return list(pairs.items())

    def ambiguous(self, flag: str, candidates: Sequence[str]) -> DataError:
        return self.error(f"more than one column could be meant. Choose with {choices(flag, candidates)}")

    def needed(self, role: str, what: str, common: Sequence[str] | None = None) -> str:
        if (column := self.role(role, common)) is None:
            raise self.missing(role, what)
        return column

    def missing(self, role: str, what: str, likely: Sequence[str] = ()) -> DataError:
        problem = f"no column holds {what}"
        look_alikes = []
        if used := getattr(self._calibrated, role):
            problem += f" (it was {quoted(used)} at calibration)"
            look_alikes = self.resembling(used)
        remedy = f"Name it with {self._stand_ins(role, [*look_alikes, *likely])}"
        if role == "label":
            remedy += ", or join it from another file with --truth FILE"
        return self.error(f"{problem}. {remedy}")

    def groups(self, asked: Sequence[str]) -> tuple[tuple[str, ...], dict[str, int]]:
        """The columns of `--by`, and the number of bins of those written COL:N."""
        columns = []
        bins = {}
        for choice in asked:
            binned = re.fullmatch(r"(?P<name>.*):(?P<count>\d+)", choice)
            if binned is None or self.lookup(choice) is not None:
                columns.append(self.column(choice, "--by"))
                continue
            column = self.column(binned["name"], "--by")
            columns.append(column)
            bins[column] = int(binned["count"])
            require(2 <= bins[column] <= limits.BINS, f"--by {choice}: give 2 to {limits.BINS:,} bins")
        require(len(set(columns)) == len(columns), "--by names one column twice")
        return tuple(columns), bins

    def samples(self, names: Sequence[str]) -> list[pa.Array]:
        """The first values of each column. Asking for many at once reads the first rows only once."""
        if missing := [name for name in names if name not in self._samples]:
            batch = self.source.sample(missing).batch
            self._samples.update(zip(batch.schema.names, batch.columns, strict=True))
        return [self._samples[name] for name in names]

    def sample(self, name: str) -> pa.Array:
        return self.samples([name])[0]

    def numbers(self, name: str) -> Array | None:
        """The column's first values, NaN where missing; None if it is mostly something other than numbers."""
        return sample_numbers(self.sample(name), self.source.decimal)

    def distinct(self, name: str | None) -> list[str]:
        """The different non-empty values among the first rows, as match keys."""
        if name is None:
            return []
        values = self.source.examples(name)
        if values is None:
            values = self.sample(name)
        return [key for key in Categories.of(values).counts() if key]
