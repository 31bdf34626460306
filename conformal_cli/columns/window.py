"""--since and --until: the stretch of time whose rows count."""

import math
import re
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.times import ISO, ORDINAL, ZONED, TimeColumn, has_zone
from conformal_cli.core import Array
from conformal_cli.errors import DataError, UsageError, pasted, quoted
from conformal_cli.io.source import Chunk
from conformal_cli.options import require
from conformal_cli.values.arrays import matches, value_type
from conformal_cli.values.keys import IN_UTC, UTC_NAMES
from conformal_cli.values.text import as_text

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Window(Struct, frozen=True):
    time: TimeColumn
    since: float | None
    until: float | None
    # The flags to pass if the column proves to have a zone other than UTC; empty if the bounds have their own.
    zoned_flags: str = ""

    @classmethod
    def find(cls, finder: Finder) -> "Window | None":
        given = {"--since": finder.flags.since, "--until": finder.flags.until}
        bounds = {flag: text.strip() for flag, text in given.items() if text is not None}
        if not bounds:
            return None
        time = TimeColumn.find(finder, calendar=False)
        assert time is not None
        sample = finder.sample(time.name)
        if not len(sample) and all(map(_is_number, bounds.values())):
            # With no rows to show what the column holds, the bounds do.
            time = TimeColumn(time.name, ORDINAL, time.zoned, time.unit)

        zoned_flags = ""
        if time.spelling == ORDINAL:
            values = {flag: _number(flag, text, time.name) for flag, text in bounds.items()}
        else:
            moments = {flag: _moment(flag, text) for flag, text in bounds.items()}
            if len(sample) and _is_zoneless(time, value_type(sample.type)):
                _refuse_offsets(moments, time.name)
            values = {flag: _microseconds(moment) for flag, moment in moments.items()}
            zoneless = {flag: moment for flag, moment in moments.items() if moment.tzinfo is None}
            zoned_flags = " ".join(f"{flag} {pasted(moment.isoformat() + 'Z')}" for flag, moment in zoneless.items())
        in_order = values.get("--since", -math.inf) < values.get("--until", math.inf)
        require(in_order, "--since must be earlier than --until, or no row lies between them")
        return cls(time, values.get("--since"), values.get("--until"), zoned_flags)

    def holds(self, chunk: Chunk) -> Array:
        """Which rows lie inside. A row whose time cannot be read is a bad row."""
        times = chunk.checked(self.time.read)
        if self.zoned_flags and self._has_offsets(chunk.batch.column(self.time.name)):
            raise DataError(
                f"{chunk.file}: {quoted(self.time.name)} has a time zone other than UTC, so a time without one can be "
                f"read in two ways. Add its offset, such as +01:00, or for UTC pass {self.zoned_flags}"
            )
        inside = np.ones(len(times), bool)
        if self.since is not None:
            inside &= times >= self.since
        if self.until is not None:
            inside &= times < self.until
        return inside

    def _has_offsets(self, column: pa.Array) -> bool:
        kind = value_type(column.type)
        if pa.types.is_timestamp(kind):
            return kind.tz is not None and kind.tz not in UTC_NAMES
        if self.time.unit is not None or _is_zoneless(self.time, kind):
            return False
        text = pc.utf8_trim_whitespace(as_text(column))
        return bool((matches(text, ZONED) & ~matches(text, IN_UTC)).any())


def flagged_time(flag: str, text: str, time: TimeColumn) -> int:
    """A flag's value, to be compared with the times of a column that was read before."""
    if time.spelling == ORDINAL:
        return math.floor(_number(flag, text, time.name))
    moment = _moment(flag, text.strip())
    if _is_zoneless(time, pa.string()):
        _refuse_offsets({flag: moment}, time.name)
    require(
        moment.tzinfo is not None or not time.zoned,
        f"{quoted(time.name)} has a time zone, so {flag} needs one too, as in {moment.isoformat()}Z",
    )
    return int(_microseconds(moment))


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


def _number(flag: str, text: str, column: str) -> float:
    require(
        _is_number(text),
        f"{quoted(column)} holds numbers, so {flag} takes one too; got {quoted(text)}. If they stand for times, say "
        "how with --time-format, such as epoch or %Y%m%d",
    )
    return float(text)


def _moment(flag: str, text: str) -> datetime:
    is_month = re.fullmatch(r"\d{4}-\d\d", text)
    try:
        return datetime.fromisoformat(f"{text}-01" if is_month else text)
    except ValueError:
        raise UsageError(
            f"{flag} takes an ISO 8601 date or time, such as 2024-01-31 or 2024-01-31T08:00:00Z; got {quoted(text)}"
        ) from None


def _microseconds(moment: datetime) -> float:
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=UTC)
    return (moment - _EPOCH) // timedelta(microseconds=1)


def _is_zoneless(time: TimeColumn, kind: pa.DataType) -> bool:
    """Counts since 1970 are in UTC, and so are the times that --time-format ISO8601 finds without a zone."""
    if pa.types.is_temporal(kind):
        return not has_zone(kind)
    in_utc = time.unit is not None or time.spelling == ISO
    return not (in_utc or time.zoned or "%z" in time.spelling)


def _refuse_offsets(moments: dict[str, datetime], column: str) -> None:
    for flag, moment in moments.items():
        if moment.utcoffset():
            raise UsageError(
                f"{flag} has a time zone other than UTC and {quoted(column)} has none, so they can be compared in two "
                f"ways. If the column is in that zone, pass {flag} {pasted(moment.replace(tzinfo=None).isoformat())}"
            )
