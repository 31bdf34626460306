"""What a job raises by itself. Each alarm is one line: what happened, since when, and what to do."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from conformal_cli.columns.times import period_name, periods
from conformal_cli.core.evidence import divergence
from conformal_cli.errors import counted
from conformal_cli.job.settings import Job, Model
from conformal_cli.job.store import Tally
from conformal_cli.kinds.risk.columns import LEFT_OUT
from conformal_cli.monitor.tolerance import alarm_of
from conformal_cli.options import DriftOptions
from conformal_cli.schema.drift_state import Losses, PeriodCounts

NO_SCORES, NO_LABELS, BROKEN_MODEL, TOLERANCE, FAILED_GATE = NAMES = (
    "no_scores",
    "no_labels",
    "broken_model",
    "tolerance",
    "failed_gate",
)
# A model is broken if so many labelled periods in a row miss more than alpha to this power. Errors with an exponential
# tail do that once they are 1 / power times as large. At an alpha of 0.1, the limits are 79% and 38%.
_BROKEN_POWERS = {1: 0.1, 7: 0.425}
# A few labels can be that unlucky, so chance must be ruled out too, by the Chernoff bound.
_CHANCE = 1e-6
_TO_CLEAR = "To clear this, move since in [alarms] past that stretch"
_IF_CALIBRATING = (
    "Mend the model or its inputs. If the change is meant to last, give [calibrate] a history of labelled rows "
    "from after it, and set since in [calibrate] to their start"
)


def period_of(time: int, every: str) -> int:
    return int(periods(np.array([time]), every)[0])


def period_start(period: int, every: str) -> int:
    return int(np.datetime64(period_name(period, every), "us").astype(np.int64))


def tallies_of(report: Mapping[str, Any], every: str) -> list[Tally]:
    """Of a report's labelled periods. A level with no target, as after --fdr, judges nothing."""
    controlled, tallies = report["controlled"], []
    for by_level in zip(*(level["periods"] for level in report["levels"]), strict=True):
        judged, missed = [], []
        for level, figures in zip(report["levels"], by_level, strict=True):
            count = figures.get("examples", figures["rows"] - figures["unlabelled"])
            # Not every promise is about all of them.
            count -= figures.get(LEFT_OUT.get(controlled, "anomalies"), 0)
            judged.append(0 if level["alpha"] is None or figures[controlled] is None else count)
            missed.append(round(judged[-1] * (1 - (figures[controlled] or 0)), 3))
        if by_level[0]["rows"] > by_level[0]["unlabelled"]:
            time = int(np.datetime64(by_level[0]["period"], "us").astype(np.int64))
            tallies.append(Tally(period_of(time, every), judged, missed))
    return tallies


def summed(tallies: Sequence[Tally]) -> list[Tally]:
    """One for each period, in order. A month is tallied a week at a time."""
    by_period: dict[int, Tally] = {}
    for tally in tallies:
        if (earlier := by_period.get(tally.period)) is not None:
            judged, missed = np.add(earlier.judged, tally.judged), np.add(earlier.missed, tally.missed)
            tally = Tally(tally.period, judged.tolist(), missed.tolist())
        by_period[tally.period] = tally
    return [by_period[period] for period in sorted(by_period)]


def no_scores(job: Job, last_period: int, now: int) -> str | None:
    """The period that is under way does not count, since its rows may be still to come."""
    silent = now - last_period - 1
    if job.alarms.no_scores is False or silent < job.alarms.no_scores:
        return None
    return (
        f"no rows for {counted(silent, job.every)}, since {period_name(last_period + 1, job.every)}. Check the step "
        f"that writes {job.scores}"
    )


def no_labels(job: Job, last_period: int, now: int) -> str | None:
    if job.alarms.no_labels is False or now - last_period < job.alarms.no_labels:
        return None
    return (
        f"no row has got a label for {counted(now - last_period, job.every)}, since "
        f"{period_name(last_period, job.every)}. Check the step that writes {job.truth or job.scores}, and that its "
        "ids and times are the rows' own"
    )


def _promised_alphas(model: Model) -> list[float]:
    """Where classes have their own, any mix of them is promised only the loosest."""
    return [max([alpha, *model.threshold.class_alphas.values()]) for alpha in model.threshold.alphas]


def broken_model(job: Job, model: Model, raw: Sequence[Tally]) -> str | None:
    found = []
    for level, alpha in enumerate(_promised_alphas(model)):
        own = [tally for tally in raw if tally.judged[level]]
        judged = np.cumsum([0, *(tally.judged[level] for tally in own)])
        missed = np.cumsum([0, *(tally.missed[level] for tally in own)])
        for length, power in _BROKEN_POWERS.items():
            ends = np.arange(length, len(own) + 1)
            trials = judged[ends] - judged[ends - length]
            rates = np.clip((missed[ends] - missed[ends - length]) / trials, 0, 1)
            is_broken = (rates > alpha**power) & (trials * divergence(rates, alpha) > -math.log(_CHANCE))
            for place in np.flatnonzero(is_broken)[:1].tolist():
                found.append((own[place + length - 1].period, own[place].period, 1 - rates[place], alpha))
    if not found:
        return None
    last, first, share, alpha = min(found)
    when = period_name(first, job.every)
    when = f"on {when}" if first == last else f"from {when} to {period_name(last, job.every)}"
    figures = f"for {share:.0%} of the labelled rows {when}, where {(1 - alpha) * 100:.4g}% was the aim"
    if job.calibrate is not None:
        return f"the results that the job issued held {figures}. {_IF_CALIBRATING}. {_TO_CLEAR}"
    return (
        f"{model.file}, as calibrated, kept its promise {figures}. Mend the model or its inputs, or calibrate again. "
        f"{_TO_CLEAR}"
    )


def tolerance(job: Job, model: Model, issued: Sequence[Tally]) -> str | None:
    """The test of `drift --tolerance`."""
    alphas, allowed = _promised_alphas(model), job.alarms.tolerance
    for level, alpha in enumerate(alphas):
        if alpha + allowed >= 1:
            continue
        counts = [
            PeriodCounts(period=tally.period, rows=tally.judged[level], misses=[math.floor(tally.missed[level])])
            for tally in issued
            if tally.judged[level]
        ]
        losses = Losses(tolerance=allowed, every=job.every, periods=counts)
        alarm = alarm_of(losses, alpha, DriftOptions.level / len(alphas))
        if alarm is not None:
            figures = f"under {(1 - alpha - allowed) * 100:.4g}% of the labelled rows since about {alarm.began.time}"
            if job.calibrate is not None:
                return f"the results that the job issued have held for {figures}. {_IF_CALIBRATING}. {_TO_CLEAR}"
            return (
                f"the results issued under {model.file} have held for {figures}. Look at the model and its inputs, "
                f"and calibrate on recent rows. {_TO_CLEAR}"
            )
    return None
