"""The columns of forecasts."""

from dataclasses import dataclass

from conformal_cli.layout import Clock, Parts, Predictions, as_parts


@dataclass(frozen=True, kw_only=True)
class Forecasts(Predictions):
    time: str
    # With none, there is only one series.
    series: tuple[str, ...] = ()
    origin: str | None = None
    step: str | None = None
    # The step of every row.
    fixed_step: int | None = None
    # What --origin-at says of the file at hand.
    origin_at: int | None = None
    time_format: str | None = None
    clock: Clock = "local"

    @property
    def forecast_columns(self) -> tuple[str, ...]:
        return (*self.series, *(name for name in (self.time, self.origin, self.step) if name is not None))

    @property
    def taken(self) -> set[str]:
        return super().taken | set(self.forecast_columns)

    @property
    def is_told_steps(self) -> bool:
        return self.step is not None or self.fixed_step is not None

    @property
    def parts(self) -> Parts:
        single = {"time": self.time, "origin": self.origin, "step": self.step}
        return super().parts | as_parts(single) | {"series": self.series}
