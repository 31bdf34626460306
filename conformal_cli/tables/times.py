"""A time column as microseconds since 1970 (UTC where it has a zone), and the period that each time falls in."""

from itertools import product

import numpy as np
import pyarrow as pa

from conformal_cli.errors import listed, quoted
from conformal_cli.maths import Array
from conformal_cli.records import record
from conformal_cli.tables import kernels
from conformal_cli.tables.arrays import blank, decoded, matches, nulls, to_arrow, to_numpy
from conformal_cli.tables.chunk import Chunk
from conformal_cli.tables.finder import Finder
from conformal_cli.tables.formatting import as_text
from conformal_cli.tables.numbers import finite_numbers

_ISO, _EPOCH, _ORDINAL = "ISO8601", "epoch", "ordinal"
_DATES = ["%Y/%m/%d", "%Y.%m.%d", "%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"]
_DATES += [
    mark.join(order) for mark in "/.-" for year in ("%Y", "%y") for order in (("%d", "%m", year), ("%m", "%d", year))
]
_CLOCKS = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p"]
_ISO_START = r"^([0-9]{4}-[0-9]{2}|(19|20)[0-9]{2}([01][0-9][0-3][0-9])?$)"
_ZONED = r"(Z|[0-9]:[0-9.]+[+-][0-9]{2}(:?[0-9]{2})?)$"
_HOUR = 3_600_000_000
_DAY = 24 * _HOUR


@record
class TimeColumn:
    name: str
    spelling: str

    @classmethod
    def find(cls, finder: Finder, calendar: bool) -> "TimeColumn | None":
        """Unless `calendar` dates are needed, any numbers will do, since they give an order."""
        if finder.flags.time is None:
            return None
        name = finder.column(finder.flags.time, "--time")
        sample = decoded(finder.samples([name])[0])
        if finder.flags.time_format is not None or pa.types.is_temporal(sample.type):
            return cls(name, finder.flags.time_format or _ISO)
        text = kernels.utf8_trim_whitespace(as_text(sample))
        text = kernels.unique(kernels.filter(text, to_arrow(~blank(text))))
        if 2 * matches(text, _ISO_START).sum() >= len(text):
            years = len(text) and matches(text, r"^[0-9]+$").all() and not calendar
            return cls(name, _ORDINAL if years else _ISO)
        if finder.numbers(name) is not None:
            if calendar:
                raise finder.error(
                    f"{quoted(name)} holds numbers. If they are seconds or finer since 1970, pass --time-format "
                    "epoch; export a spreadsheet's day numbers as dates"
                )
            return cls(name, _ORDINAL)
        first = text.slice(0, 1)
        likely = [day + clock for day, clock in product(_DATES, _CLOCKS) if not _by_format(first, day + clock)[1].any()]
        failures = {spelling: int(_by_format(text, spelling)[1].sum()) for spelling in likely}
        best = [spelling for spelling in likely if failures[spelling] == min(failures.values())]
        if not best or len({_by_format(text, spelling)[0].tobytes() for spelling in best}) > 1:
            doubt = f"could be {listed(best)}" if best else "is not a date in a known spelling"
            raise finder.error(f"{quoted(text[0])} in {quoted(name)} {doubt}. Say how to read it with --time-format")
        return cls(name, best[0])

    def read(self, chunk: Chunk) -> Array:
        """Whole microseconds, or floats for a column that only gives an order."""
        column = decoded(chunk.batch.column(self.name))
        if self.spelling == _ORDINAL:
            return finite_numbers(chunk, self.name)
        if self.spelling == _EPOCH:
            counts = np.nan_to_num(finite_numbers(chunk, self.name))
            # Seconds, milliseconds, microseconds or nanoseconds: only one gives a year from 1973 to 5138.
            unit = np.searchsorted([1e11, 1e14, 1e17], np.abs(counts))
            return np.clip(counts * 1e6 / 1000.0**unit, -2e17, 2e17).astype(np.int64)
        if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            stamps = kernels.cast(column, pa.timestamp("us", getattr(column.type, "tz", None)), safe=False)
            times, unread = to_numpy(stamps), nulls(stamps)
        else:
            times, unread = self._from_text(as_text(column))
        chunk.fault(unread, self.name, "is not a time like the others. Correct it, or pass --time-format")
        return times

    def _from_text(self, text: pa.Array) -> tuple[Array, Array]:
        if self.spelling == _ISO and len(text):
            try:
                stamps = kernels.cast(text, pa.timestamp("us", "UTC" if matches(text.slice(0, 1), _ZONED)[0] else None))
                return to_numpy(stamps), nulls(stamps)
            except pa.ArrowInvalid:
                pass
        encoded = kernels.dictionary_encode(kernels.utf8_trim_whitespace(text), null_encoding="encode")
        times, unread = _by_format(encoded.dictionary, self.spelling)
        return times[to_numpy(encoded.indices)], unread[to_numpy(encoded.indices)]

    def show(self, time: float) -> str:
        if self.spelling == _ORDINAL:
            return f"{time:.15g}"
        return str(np.datetime64(int(time), "us").astype("M8[s]")).replace("T", " ").removesuffix(" 00:00:00")


def _by_format(text: pa.Array, spelling: str) -> tuple[Array, Array]:
    import pandas as pd

    try:
        parsed = pd.to_datetime(text.to_pandas(), format=spelling, errors="coerce", utc=True)
    except ValueError:
        return np.zeros(len(text), np.int64), np.ones(len(text), bool)
    times = parsed.dt.tz_localize(None).to_numpy("M8[us]")
    return times.view(np.int64), np.isnat(times)


def periods(times: Array, every: str) -> Array:
    """A whole number for each time's period. Weeks begin on Monday."""
    if every == "hour":
        return times // _HOUR
    days = times // _DAY
    if every == "month":
        # The calendar is slow, so it is asked once for each day.
        first, last = (int(days.min()), int(days.max())) if len(days) else (0, 0)
        span = np.arange(first, last + 1) if last - first < len(days) else None
        months = (days if span is None else span).astype("M8[D]").astype("M8[M]").view(np.int64)
        return months if span is None else months[days - first]
    return days if every == "day" else (days + 3) // 7


def period_name(period: int, every: str) -> str:
    if every == "hour":
        return str(np.datetime64(period, "h")) + ":00"
    return str(
        np.datetime64(period, "M")
        if every == "month"
        else np.datetime64(period if every == "day" else period * 7 - 3, "D")
    )
