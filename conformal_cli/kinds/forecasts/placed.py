"""The series and date of each row of a chunk, held in few bytes."""

from dataclasses import dataclass

from conformal_cli.core import Array
from conformal_cli.core.codes import Codes


@dataclass(frozen=True)
class Placed:
    # A code for each row, and the series or date that each code stands for.
    series_codes: Codes
    series_of_code: Array
    date_codes: Codes
    date_of_code: Array

    @property
    def series(self) -> Array:
        return self.series_codes.spread(self.series_of_code)

    @property
    def dates(self) -> Array:
        return self.date_codes.spread(self.date_of_code)

    def of_dates(self, by_date: Array) -> Array:
        """For each row, its date's entry."""
        return self.date_codes.spread(by_date.take(self.date_of_code))

    def summed(self, by_series: Array, by_date: Array) -> Array:
        """For each row, its series' entry plus its date's."""
        total = self.series_codes.spread(by_series.take(self.series_of_code))
        total += self.of_dates(by_date)
        return total
