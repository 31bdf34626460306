"""Every sentence that `guarantee` can print, held to data that is built to break it.

Each calibration is drawn with replacement from a finite population, so a threshold's coverage of that population is
its true coverage, with no error of its own. Only the runs that write a file count.
"""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache, partial
from types import CodeType

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import calibrate, classified, covered, errors, forecast_panel, regressed

import conformal_cli
from conformal_cli import DataError
from conformal_cli.core.calibrators import reaching_rank
from conformal_cli.kinds import table
from conformal_cli.options import PredictOptions
from conformal_cli.threshold.guarantee import guarantee, promise_of_run

pytestmark = pytest.mark.filterwarnings("ignore::conformal_cli.ConformalWarning")

ROWS = 3000
CLASSES = np.array(list("abcde"))

# Populations. In each, the smaller a site, class or example, the harder it is.


def skeleton(rng, examples):
    """With `examples`, most have a row or two and a few have thirty, and nine rows in ten are at their home site."""
    sizes = rng.choice([1, 2, 10, 30], ROWS // 6, p=[0.3, 0.3, 0.3, 0.1]) if examples else np.ones(ROWS, int)
    unit = np.repeat(np.arange(len(sizes)), sizes)
    site = rng.choice(4, len(sizes), p=[0.6, 0.25, 0.12, 0.03])[unit]
    hardness = (1 + site) * rng.lognormal(0, 0.3, len(sizes))[unit]
    if examples:
        away = rng.random(len(unit)) < 0.1
        site = np.where(away, (site + 1) % 3, site)
        hardness *= np.where(away, 0.1, 1) * (0.5 + 1 / sizes[unit])
    shift = rng.random(len(unit)) < 0.3
    columns = {"unit": unit, "site": site, "shift": shift * 1, "w": np.where(shift, 4.0, 1.0)}
    return pd.DataFrame(columns), hardness * (1 + shift)


@cache
def classes(examples=False, digits=None, unscored=0.0, count=5):
    """An overconfident model. `digits` makes ties, and `unscored` is the share of labels that have no column."""
    rng = np.random.default_rng(1)
    rows, hardness = skeleton(rng, examples)
    shares = 0.45 ** np.arange(count)
    usual, odd = (rng.choice(count, len(rows), p=shares / shares.sum()) for _ in range(2))
    label = np.where(rng.random(len(rows)) < 0.1, odd, usual[rows.unit])
    logits = rng.normal(0, 2, (len(rows), count))
    logits[rows.index, label] += 12 / (hardness + label) + 8 * (label != usual[rows.unit])
    probs = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    if digits:
        probs = probs.round(digits) + 0.01
        probs /= probs.sum(axis=1, keepdims=True)
    names = np.where(rng.permutation(len(rows)) < unscored * len(rows), "other", CLASSES[label])
    return rows.assign(label=names, **{f"p_{CLASSES[place]}": probs[:, place] for place in range(count)})


@cache
def lists(unlisted, examples=False):
    rows = classes(examples, unscored=unlisted)
    scores = (0.9 * rows.filter(like="p_")).to_numpy().tolist()
    return rows.filter(regex="^(?!p_)").assign(labels=[CLASSES.tolist()] * len(rows), scores=scores)


@cache
def numbers(examples=False, whole=False):
    """Skewed errors that grow with the prediction. The quantiles are too narrow, and for a few rows far too wide."""
    rng = np.random.default_rng(2)
    rows, hardness = skeleton(rng, examples)
    pred = rng.uniform(5, 40, len(rows))
    scale = hardness * pred / 20
    y, y2 = (pred + scale * (rng.exponential(size=len(rows)) - 0.7) for _ in range(2))
    if whole:
        y, pred = y.round().clip(0, 45), pred.round()
    half = np.where(rng.random(len(rows)) < 0.1, 30, 0.3)
    return rows.assign(y=y, pred=pred, y2=y2, pred2=pred + 1, **{"q0.05": pred - half, "q0.95": pred + half})


@cache
def items(unlisted=0.0):
    """Long tables. A share of the examples has no positive."""
    rng = np.random.default_rng(3)
    rows, hardness = skeleton(rng, examples=True)
    rows = pd.concat([rows, rows.drop_duplicates("unit")], ignore_index=True)
    label = (rng.random(len(rows)) < 0.5) & (rows.index < len(hardness)) | ~rows.unit.duplicated()
    label &= rows.unit >= unlisted * rows.unit.nunique()
    score = rng.normal(rng.normal(0, 0.3, len(rows))[rows.unit] + label * 6 / np.resize(hardness, len(rows)) ** 0.5)
    return rows.assign(site=rows.groupby("unit").site.transform("first"), label=label * 1, score=score.round(1))


@cache
def tags(unscored=0.0):
    """Multi-label rows, of which a share also has a label with no score."""
    rng = np.random.default_rng(4)
    rows, hardness = skeleton(rng, examples=False)
    truth = rng.random((ROWS, 5)) < 0.9 / hardness[:, None] ** 0.5
    scores = stats.norm.cdf(rng.normal(truth * 4 / hardness[:, None] ** 0.3 - 1.5)).round(2)
    others = rng.permutation(ROWS) < unscored * ROWS
    label = [["other"] if other else CLASSES[own].tolist() for own, other in zip(truth, others, strict=True)]
    return rows.assign(label=label, **{f"p_{name}": scores[:, place] for place, name in enumerate(CLASSES)})


@cache
def flags():
    rng = np.random.default_rng(5)
    rows, hardness = skeleton(rng, examples=False)
    label = rng.random(ROWS) < 0.4
    return rows.assign(label=label * 1, score=rng.normal(label * 4 / hardness**0.3, hardness**0.2).round(1))


def drawn(population, units, rng):
    """So many units, each with new names."""
    places = np.argsort(population.unit.to_numpy(), kind="stable")
    sizes = np.bincount(population.unit)
    chosen = rng.integers(len(sizes), size=units)
    unit = np.repeat(np.arange(units), sizes[chosen])
    within = np.arange(len(unit)) - np.searchsorted(unit, unit)
    rows = population.iloc[places[(np.cumsum(sizes) - sizes)[chosen][unit] + within]].reset_index(drop=True)
    return rows.assign(unit=unit, id=rng.integers(2**40) + rows.index)


# Judges: what the sentence is about, for each row or example of the population. NaN where it does not count.


def holds_truth(result):
    return covered(result) * 1.0


def holds_both(result):
    inside = [result[name].between(result[f"interval_lower_{name}"], result[f"interval_upper_{name}"]) for name in BOTH]
    return np.logical_and(*inside) * 1.0


def per_example(figure):
    def judge(result):
        counts = result.assign(found=result.keep & (result.label == 1)).groupby("unit")[["found", "keep", "label"]]
        sums = counts.transform("sum")
        return figure(sums.found, sums.keep, sums.label).where(~result.unit.duplicated()) * 1.0

    return judge


def per_tag_set(share_of):
    def judge(result):
        found = [len({*own} & {*kept}) for own, kept in zip(result.label, result.prediction_set, strict=True)]
        return found / result[share_of].map(len)

    return judge


BOTH = ("y", "y2")
RECALL = per_example(lambda found, kept, positive: found / positive)
PRECISION = per_example(lambda found, kept, positive: found / kept)
ALL_TRUE = per_example(lambda found, kept, positive: (found == kept) * 1.0)
HIT = per_example(lambda found, kept, positive: (found > 0) * 1.0)


@dataclass
class Case:
    population: Callable
    units: int
    options: dict = field(default_factory=dict)
    judge: Callable = holds_truth
    runs: int = 16
    # So many truths are out of reach that it is enough for a file to be rare.
    borderline: bool = False

    def thresholds(self, runs=None, seed=0):
        rng = np.random.default_rng(seed)
        for _ in range(runs or self.runs):
            try:
                yield calibrate(drawn(self.population(), self.units, rng), **self.options)
            except DataError:
                continue

    def coverage(self, threshold):
        """In each of the slices that the sentence names."""
        rows, sentence = self.population(), threshold.guarantee
        values = np.asarray(self.judge(conformal_cli.predict(rows.assign(id=rows.index), threshold)), float)
        weights = np.ones(len(rows))
        if "a random row of a new one" in sentence:
            weights /= np.bincount(rows.unit)[rows.unit]
        if "the true ratio of new to calibration density" in sentence:
            weights *= rows.w.to_numpy()
        weights[np.isnan(values)] = 0
        return {
            name: np.average(np.nan_to_num(values[own]), weights=weights[own])
            for name, own in promised_slices(rows, threshold).items()
            if weights[own].any()
        }


def promised_slices(rows, threshold):
    sentence = threshold.guarantee
    if ", overall, not for each" in sentence:
        return {"all": np.ones(len(rows), bool)}
    keys = {name: rows[name].astype(str) for name in threshold.columns.by}
    for name, edges in threshold.bins.items():
        keys[name] = pd.Series(np.searchsorted(edges, rows[name], side="right")).astype(str)
    if "each class" in sentence and "not for each class" not in sentence:
        keys["class"] = rows.label.where(rows.label != "other")
    if "each cluster of classes" in sentence:
        keys["cluster"] = rows.label.map(dict(zip(threshold.classes, map(str, threshold.clusters), strict=True)))
    if "not within their combinations" in sentence:
        return {
            (name, value): (own == value).to_numpy() for name, own in keys.items() for value in own.dropna().unique()
        }
    cells = pd.DataFrame(keys).groupby(list(keys)).indices
    cells = {name if isinstance(name, tuple) else (name,): own for name, own in cells.items()}

    def names(entries):
        return {(*(entry.group or {}).values(), *filter(None, [entry.class_])) for entry in entries if not entry.pooled}

    finite = names(entry for entry in threshold.thresholds if np.isfinite(entry.threshold))
    if "all the others together" in sentence:
        own = names(threshold.thresholds)
        rare = [places for name, places in cells.items() if name not in own]
        cells = {name: cells[name] for name in own} | ({"rare": np.concatenate(rare)} if rare else {})
    if "nothing is promised for a group with too few" in sentence:
        cells = {name: places for name, places in cells.items() if name in finite}
    return cells


def shortfalls(case, runs=None):
    """The slices whose coverage lies below the sentence's figure by more than chance explains."""
    thresholds = list(case.thresholds(runs))
    if case.borderline and len(thresholds) < 0.15 * case.runs:
        return {}
    assert len(thresholds) >= 8, "too few runs wrote a file"
    sentence = thresholds[0].guarantee
    target = float(re.search(r"[Aa]t least ([\d.]+)%", sentence)[1]) / 100
    coverage = pd.DataFrame([{str(name): own for name, own in case.coverage(each).items()} for each in thresholds])
    if chance := re.search(r"with probability ([\d.]+)% over the calibration set", sentence):
        short = (coverage < target - 1e-9).any(axis=1).sum()
        return {"runs": short} if short > stats.binom.ppf(0.999, len(coverage), 1 - float(chance[1]) / 100) else {}
    assert "on average over calibration sets" in sentence
    coverage = coverage.loc[:, coverage.count() >= 5]
    margin = stats.t.ppf(1 - 0.002 / coverage.shape[1], coverage.count() - 1) * coverage.sem()
    return coverage.mean()[coverage.mean() + margin < target - 1e-9].to_dict()


IN_EXAMPLES = {"example": "unit"}
PARTIAL = {"partial": True}
POINT = {"label": "y", "pred": "pred"}
ENDS = {"label": "y", "lower": "q0.05", "upper": "q0.95"}
TARGETS = {"label": "y,y2", "pred": "pred,pred2"}
LONG = {"example": "unit", "probs": "score"}
BY_SITE = {"by": "site"}
TIED = partial(classes, digits=1)
BINARY = partial(classes, count=2)

CASES = {
    "sets, few rows": Case(classes, 14, runs=40),
    "sets, tied, aps": Case(TIED, 200, {"method": "aps"}),
    "sets, random ties by site": Case(TIED, 400, {"param": "ties=random"} | BY_SITE),
    "sets, by class and site": Case(classes, 600, {"per_class": True} | BY_SITE),
    "sets, auto in bins": Case(classes, 600, {"method": "auto", "by": "p_a:3"}, runs=10),
    "sets, clusters": Case(classes, 800, {"clustered": True, "param": "clusters=2"}),
    "sets, pooled classes": Case(classes, 400, {"per_class": True, "pool_rare": True}),
    "sets, each": Case(classes, 500, {"per_class": True, "each": "shift"}, runs=10),
    "sets, delta": Case(classes, 1000, {"delta": 0.1} | BY_SITE),
    "sets, weights by class": Case(classes, 600, {"weight": "w", "per_class": True}),
    "sets, examples by class": Case(partial(classes, True, count=2), 300, {"per_class": True} | IN_EXAMPLES),
    "sets, labels with no column": Case(partial(classes, unscored=0.05), 200, runs=24),
    "sets, those by class": Case(partial(classes, unscored=0.2), 400, {"per_class": True}),
    "venn-abers": Case(BINARY, 400, {"method": "venn-abers"} | BY_SITE),
    "lists, few rows": Case(partial(lists, 0.0), 20, PARTIAL),
    "lists, unlisted near alpha": Case(partial(lists, 0.06), 300, PARTIAL, runs=24),
    "lists, borderline": Case(partial(lists, 0.1), 100, PARTIAL, runs=40, borderline=True),
    "sets, borderline": Case(partial(classes, unscored=0.1), 100, runs=40, borderline=True),
    "hit, borderline": Case(partial(items, 0.1), 100, {"method": "hit", "param": "score=raw"} | LONG, HIT, 40, True),
    "recall, borderline": Case(partial(tags, 0.09), 100, {"method": "recall"}, per_tag_set("label"), 40, True),
    "lists, by site": Case(partial(lists, 0.04), 300, PARTIAL | {"alpha": 0.3, "by": "shift"}),
    "lists, examples": Case(partial(lists, 0.05, True), 200, PARTIAL | IN_EXAMPLES),
    "intervals, signed in bins": Case(numbers, 500, POINT | {"method": "signed", "by": "pred:3"}),
    "intervals, examples by site": Case(partial(numbers, True), 300, POINT | IN_EXAMPLES | BY_SITE),
    "intervals, a grid of examples": Case(partial(numbers, True), 60, {"quantile_columns": "q0*"} | IN_EXAMPLES),
    "intervals, cqr, upper, pooled": Case(numbers, 300, ENDS | {"side": "upper", "pool_rare": True} | BY_SITE),
    "intervals, lower, delta": Case(numbers, 300, POINT | {"side": "lower", "delta": 0.2}),
    "intervals, weights": Case(numbers, 200, POINT | {"weight": "w", "method": "normalized"}),
    "intervals, half-life": Case(numbers, 300, POINT | {"half_life": 50}),
    "intervals, each": Case(numbers, 400, POINT | {"each": ["site", "shift"]}, runs=10),
    "intervals, whole": Case(partial(numbers, whole=True), 100, POINT | {"whole": True, "min": 0, "max": 45}),
    "targets, examples by site": Case(partial(numbers, True), 300, TARGETS | IN_EXAMPLES | BY_SITE, holds_both),
    "targets, upper": Case(numbers, 100, TARGETS | {"side": "upper"}, holds_both, 10),
    "targets, lower, delta": Case(numbers, 300, TARGETS | {"side": "lower", "delta": 0.1}, holds_both, 10),
    "recall of rows": Case(
        flags, 300, {"method": "recall", "probs": "score"} | BY_SITE, lambda r: r.keep[r.label == 1].reindex(r.index)
    ),
    "recall of examples": Case(items, 200, {"method": "recall"} | LONG | BY_SITE, RECALL),
    "recall, labels with no score": Case(partial(tags, 0.05), 200, {"method": "recall"}, per_tag_set("label"), 24),
    "recall, delta": Case(items, 300, {"method": "recall", "delta": 0.1} | LONG, RECALL),
    "precision of rows": Case(flags, 1500, {"method": "precision", "probs": "score"}, lambda r: r.label.where(r.keep)),
    "precision of examples": Case(items, 500, {"method": "precision"} | LONG, PRECISION),
    "claims, random ties": Case(items, 60, {"method": "claims", "param": "ties=random"} | LONG, ALL_TRUE),
    "hit, unlisted near alpha": Case(
        partial(items, 0.06), 300, {"method": "hit", "param": "score=raw"} | LONG, HIT, 24
    ),
    "hit, auto by site": Case(items, 300, {"method": "hit"} | LONG | BY_SITE, HIT),
    "outliers": Case(
        flags,
        400,
        {"method": "outlier", "score_column": "score", "label": "label"} | BY_SITE,
        lambda r: (~r.outlier).where(r.label == 0),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_files_that_are_written_keep_their_promise(name):
    assert not shortfalls(CASES[name])


# Sentences that need a simulation of their own. Each function asserts, and returns the sentences that it tried.

SIMULATIONS = {}


def simulation(function):
    SIMULATIONS[function.__name__] = cache(function)
    return function


@simulation
def automatic_route():
    rows, sentences = classes(count=3), []
    for options in (BY_SITE | {"delta": 0.1}, {"clustered": True, "param": "clusters=2"}, {"per_class": True}):
        broken, routed = 0, []
        for threshold in Case(lambda: rows, 3000, options | {"max_auto_error": 0.15}).thresholds(8):
            auto = conformal_cli.predict(rows, threshold).query("route == 'auto'")
            wrong = auto.decision != auto.label
            by_class = "within each true class" in threshold.guarantee
            broken += (wrong.groupby(auto.label).mean().max() if by_class else wrong.mean()) > 0.15
            routed.append(len(auto) / len(rows))
        assert broken <= 2
        assert np.mean(routed) > 0.3
        sentences += [threshold.guarantee, guarantee(threshold, online=True)]
    return sentences


@simulation
def adapting_under_drift():
    """The rows come sorted from the easiest site to the hardest, so the calibrated threshold would not do."""
    sentences = []
    for case in (Case(numbers, 200, POINT), Case(partial(lists, 0.02), 200, PARTIAL)):
        rng = np.random.default_rng(0)
        threshold = calibrate(drawn(case.population(), 500, rng).query("site == 0"), **case.options)
        stream = drawn(case.population(), 10_000, rng).sort_values("site")
        assert covered(conformal_cli.predict(stream, threshold)).mean() < 0.87
        assert covered(conformal_cli.predict(stream, threshold, online=True)).mean() == pytest.approx(0.9, abs=0.015)
        sentences.append(promise_of_run(threshold, PredictOptions(online=True)))
    return sentences


@simulation
def recent_rows_under_drift():
    old = pd.concat([regressed(3000), regressed(600, seed=1, noise=3, first_id=3000)])
    new, threshold = regressed(5000, seed=2, noise=3), calibrate(old, half_life=100)
    assert covered(conformal_cli.predict(new, calibrate(old))).mean() < 0.7
    assert covered(conformal_cli.predict(new, threshold)).mean() > 0.86
    return [threshold.guarantee]


@simulation
def rates_of_classes():
    """So few rows that the rank's correction matters, and no more coverage than that rank gives."""
    case = Case(partial(classes, count=3), 160, {"class_alpha": {"a": 0.02, "c": 0.3}}, runs=40)
    thresholds = list(case.thresholds())
    coverage = pd.DataFrame([{name: own for (name,), own in case.coverage(each).items()} for each in thresholds])
    targets, margin = pd.Series({"a": 0.98, "b": 0.9, "c": 0.7}), 3 * coverage.sem()
    assert (coverage.mean() + margin >= targets).all()
    assert (coverage.mean() - margin <= targets + pd.Series({"a": 1 / 80, "b": 1 / 35, "c": 1 / 15})).all()
    assert "at least 98% for class a, 70% for class c." in thresholds[0].guarantee
    return [thresholds[0].guarantee]


@simulation
def false_discoveries():
    rng, shares = np.random.default_rng(0), []
    for threshold in CASES["outliers"].thresholds(25):
        result = conformal_cli.predict(drawn(flags(), 300, rng), threshold, fdr=0.2)
        shares.append((result.outlier & (result.label == 0)).sum() / max(result.outlier.sum(), 1))
    assert 0.05 < np.mean(shares) < 0.2
    reported = conformal_cli.report(result, threshold).to_dict()["guarantee"]
    return [promise_of_run(threshold, PredictOptions(fdr=0.2)), reported]


@simulation
def calibrated_probabilities():
    """Within any range of the probability that the label picks, it is on average the share of positives."""
    rows, gaps = BINARY(), []
    for threshold in CASES["venn-abers"].thresholds():
        result = conformal_cli.predict(rows, threshold, probabilities=True)
        positive = result.label == threshold.classes[1]
        picked = result.calibrated_high.where(positive, result.calibrated_low)
        gaps.append(((positive - picked) * (picked > 0.5)).groupby(rows.site).mean())
    gaps = pd.DataFrame(gaps)
    assert (gaps.mean().abs() < 4 * gaps.sem()).all()
    return [threshold.guarantee]


@simulation
def each_level_under_delta():
    """With uniform errors, a threshold is its own coverage."""
    rng, short = np.random.default_rng(0), []
    for _ in range(60):
        frame = errors(rng.random(700)).assign(g=np.arange(700) // 300)
        threshold = calibrate(frame, by="g", delta=0.2, alpha=[0.2, 0.1])
        short += {entry.alpha for entry in threshold.thresholds if entry.threshold < 1 - entry.alpha}
    assert 0 < max(short.count(0.1), short.count(0.2)) <= stats.binom.ppf(0.99, 60, 0.2)
    return [threshold.guarantee]


@simulation
def ready_made_scores():
    rows, rng, coverage = numbers(), np.random.default_rng(0), []
    scores = rows.assign(nonconformity=(rows.y - rows.pred).abs())[["unit", "site", "nonconformity"]]
    for _ in range(16):
        threshold = calibrate(drawn(scores, 400, rng), by="site")
        coverage.append(pd.Series(covered(conformal_cli.predict(rows, threshold))).groupby(rows.site).mean())
    coverage = pd.DataFrame(coverage)
    assert (coverage.mean() + 3 * coverage.sem() > 0.9).all()
    return [threshold.guarantee, calibrate(scores).guarantee]


@simulation
def cross_validation():
    """Uneven folds, and a model that memorises its rows."""
    rng, coverage = np.random.default_rng(0), []
    for _ in range(16):
        x = rng.normal(size=(340, 1))
        y = x[:, 0] + rng.standard_t(3, 340)
        old = pd.DataFrame({"y": y[:40], "pred": 0.0, "fold": np.repeat([0, 1, 2], [28, 9, 3])})
        new = pd.DataFrame({"y": y[40:]})
        for fold in range(3):
            train = np.flatnonzero(old.fold != fold)
            nearest = y[train][np.abs(x - x[train].T).argmin(axis=1)]
            old["pred"] = old.pred.where(old.fold != fold, nearest[:40])
            new[f"pred_{fold}"] = nearest[40:]
        threshold = calibrate(old, method="cv+")
        coverage.append(covered(conformal_cli.predict(new, threshold)).mean())
    assert "at least 71.6%" in threshold.guarantee
    assert 0.86 < np.mean(coverage) < 0.96
    return [threshold.guarantee]


@simulation
def forecasts():
    """Series whose sizes differ a hundredfold."""
    panel = forecast_panel(series=300, origins=30)
    last = panel.cutoff.max()
    threshold = calibrate(panel[panel.ds <= last], series="unique_id", pred="Model")
    result = conformal_cli.predict(panel[panel.cutoff == last].reset_index(drop=True), threshold)
    assert pd.Series(covered(result)).groupby(result.ds).mean().between(0.85, 0.95).all()
    return [threshold.guarantee]


@simulation
def totals_of_forecasts():
    panel = forecast_panel(series=300, origins=30)
    last = panel.cutoff.max()
    threshold = calibrate(panel[panel.ds <= last], series="unique_id", pred="Model", cumulative=True)
    result = conformal_cli.predict(panel[panel.cutoff == last].reset_index(drop=True), threshold)
    result["y"] = result.groupby("unique_id").y.cumsum()
    assert pd.Series(covered(result)).groupby(result.ds).mean().between(0.85, 0.95).all()
    return [threshold.guarantee]


@simulation
def labels_for_a_random_sample():
    rows, rng, coverage = numbers(), np.random.default_rng(0), []
    for _ in range(16):
        sample = drawn(rows, 300, rng)
        truth = sample[["id", "y"]][rng.random(300) < 0.6]
        threshold = calibrate(sample[["id", "pred"]], truth=truth, **POINT)
        coverage.append(covered(conformal_cli.predict(rows, threshold)).mean())
    assert np.mean(coverage) + 3 * stats.sem(coverage) > 0.9
    return [threshold.guarantee]


@simulation
def disclaimers():
    """These only say that less is promised."""
    threshold = calibrate(classified(300).assign(id=np.arange(300) // 2))
    hardest = promise_of_run(threshold, PredictOptions(hardest=5))
    assert "approximate" in threshold.guarantee
    assert "nothing is promised" in hardest
    return [threshold.guarantee, hardest]


@pytest.mark.parametrize("name", SIMULATIONS)
def test_the_other_sentences_hold(name):
    assert SIMULATIONS[name]()


def phrases(function):
    """The texts in a function, and in those of the package that it calls for a text."""
    code_objects = [function.__code__]
    for code in code_objects:
        code_objects += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        named = [function.__globals__.get(name) for name in code.co_names]
        for value in [*code.co_consts, *named]:
            if isinstance(value, str) and value != function.__doc__:
                yield value
            elif isinstance(value, dict):
                yield from (text for text in value.values() if isinstance(text, str))
            elif inspect.isfunction(value) and value.__name__ != function.__name__:
                gives_text = value.__annotations__.get("return") in (str, str | None)
                yield from phrases(value) if gives_text else ()


def test_every_sentence_has_a_case():
    wording = {*phrases(guarantee), *phrases(promise_of_run)}
    for kind in map(table.kind_named, table.MODULES):
        wording.update(phrases(kind.guarantee))
        for method in kind.methods.values():
            for name in ("claim", "claim_for_rows"):
                wording.update(re.split(r"{\w+}", getattr(method, name, None) or ""))
    tried = [next(case.thresholds()).guarantee for case in CASES.values() if not case.borderline]
    tried += [sentence for run in SIMULATIONS.values() for sentence in run()]
    wording = {phrase for phrase in wording if len(phrase.split()) > 2}
    assert len(wording) > 60
    assert [phrase for phrase in sorted(wording) if not any(phrase in sentence for sentence in tried)] == []


@pytest.mark.parametrize(("alpha", "from_lists"), [(0.1, True), (0.1, False), (0.02, True), (0.3, True)])
@pytest.mark.parametrize("size", [5, 8, 10, 30, 100])
def test_in_closed_form_lucky_samples_keep_the_promise_or_are_rare(alpha, from_lists, size):
    """Given m truths out of reach, rank k of the others covers (1 - u) k / (n - m + 1) where their true share is u."""
    n = round((size if from_lists else size + 3) / alpha)
    lost = np.arange(size + 4)
    ranks = np.array([reaching_rank(n, m, Fraction(str(alpha)), None, from_lists) for m in lost.tolist()])
    shares = np.linspace(0, 2 * alpha, 200)[:, None]
    chances = stats.binom.pmf(lost, n, shares) * (ranks <= n)
    written = chances.sum(axis=1)
    covered_and_written = (chances * (1 - shares) * ranks / (n - lost + 1)).sum(axis=1)
    assert written[0] == 1
    assert written[covered_and_written < (1 - alpha) * written - 1e-12].max() < 0.055


def test_the_advised_alpha_keeps_its_promise():
    rows, rng, margins = lists(0.12), np.random.default_rng(0), []
    for _ in range(20):
        sample = drawn(rows, 150, rng)
        with pytest.raises(DataError, match="--alpha") as refusal:
            calibrate(sample, partial=True)
        alpha = float(str(refusal.value).split()[-1])
        threshold = calibrate(sample, partial=True, alpha=alpha)
        margins.append(covered(conformal_cli.predict(rows, threshold)).mean() - (1 - alpha))
    assert np.mean(margins) > 0.01


@pytest.mark.parametrize("options", [{"each": "site"}, {"weight": "w"}, {"half_life": 500}, BY_SITE])
def test_labels_with_no_column_are_refused_where_they_would_break_one_promise(options):
    rows = classes().assign(label=lambda rows: rows.label.mask(rows.site == 3, "other"))
    with pytest.raises(DataError, match="no probability column"):
        calibrate(rows, **options)


def test_every_group_may_be_pooled():
    rows = regressed(400).assign(shop=np.arange(400) // 10)
    threshold = calibrate(rows, by="shop", pool_rare=True)
    assert [entry.pooled for entry in threshold.thresholds] == [True]
    assert covered(conformal_cli.predict(regressed(2000, 1).assign(shop=7), threshold)).mean() > 0.86


def test_mean_coverage_is_that_of_the_rank():
    """With uniform errors a threshold is its own coverage. Of 24 rows the rank is 23; one off would be 0.88 or 0.96."""
    rng = np.random.default_rng(0)
    threshold = calibrate(errors(rng.random(24 * 500)).assign(g=np.arange(24 * 500) // 24), by="g")
    assert np.mean([entry.threshold for entry in threshold.thresholds]) == pytest.approx(23 / 25, abs=0.008)


# What the options gain


def test_per_class_mends_the_rare_class_that_marginal_coverage_hides():
    old, new = (classified(20_000, seed, ("common", "rare"), sharp=1, skew=4) for seed in (0, 1))
    with pytest.warns(conformal_cli.ConformalWarning, match="'rare'.*--per-class"):
        marginal = covered(conformal_cli.predict(new, conformal_cli.calibrate(old)))
    assert marginal.mean() > 0.89
    assert marginal[new.label == "rare"].mean() < 0.05
    mended = pd.Series(covered(conformal_cli.predict(new, calibrate(old, per_class=True, by="site"))))
    assert mended.groupby([new.label, new.site]).mean().between(0.85, 0.95).all()


def test_groups_bins_and_a_learned_scale_follow_the_noise():
    old, new = regressed(8000), regressed(20_000, seed=1)
    hard = new.pred > 80

    def on_hard_rows(frame, **options):
        return covered(conformal_cli.predict(new, calibrate(frame, **options)))[hard].mean()

    assert on_hard_rows(old) < 0.8
    assert on_hard_rows(old, by="pred:5") == pytest.approx(0.9, abs=0.025)
    assert on_hard_rows(old.drop(columns="sigma"), method="normalized") == pytest.approx(0.9, abs=0.025)


def test_clusters_keep_the_promise_with_smaller_sets_than_per_class():
    names = [f"c{j}" for j in range(60)]
    old, new = classified(3000, 0, names, skew=0.1), classified(8000, 1, names, skew=0.1)
    threshold = calibrate(old, clustered=True)
    result = conformal_cli.predict(new, threshold)
    clusters = new.label.map(dict(zip(threshold.classes, threshold.clusters, strict=True)))
    by_cluster = pd.Series(covered(result)).groupby(clusters).mean()
    assert len(by_cluster) > 2
    assert by_cluster.min() > 0.84
    assert result.set_size.mean() < 0.6 * conformal_cli.predict(new, calibrate(old, per_class=True)).set_size.mean()


@pytest.mark.parametrize("options", [{}, {"per_class": True, "by": "site"}, {"method": "aps"}])
def test_equal_weights_give_the_unweighted_sets(options):
    old, new = classified(299).assign(w=0.1), classified(200, seed=1).assign(w=0.1)
    results = [
        conformal_cli.predict(new, calibrate(old, keep_scores=True, **options, **more), p_values=True)
        for more in ({}, {"weight": "w"})
    ]
    pd.testing.assert_frame_equal(*results)


def test_each_row_is_weighed_against_its_own_weight():
    threshold = calibrate(errors(range(1, 21)).assign(w=1.0), weight="w")
    result = conformal_cli.predict(pd.DataFrame({"pred": 0.0, "w": [0, 1, 2, 3]}), threshold)
    assert list(result.interval_upper) == [18, 19, 20, np.inf]


def test_the_fitted_temperature_undoes_overconfidence():
    frame = classified(20_000)
    logits = {f"logit_{name}": 2 * np.log(frame.pop(f"p_{name}")) + 5 for name in ("cat", "dog", "fox")}
    threshold = calibrate(frame.assign(**logits), probs="logit_*", logits=True, param="temperature=fit")
    assert threshold.params["temperature"] == pytest.approx(2, abs=0.12)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "auto"},
        {"method": "pas"},
        {"param": "temperature=fit"},
        {"clustered": True},
        {"by": "p_cat:2"},
        {"max_auto_error": 0.2},
    ],
)
def test_tuning_rows_are_left_out_of_calibration(options):
    threshold = calibrate(classified(2000), **options)
    assert 340 < threshold.provenance.tuning_rows < 460
    assert sum(entry.n for entry in threshold.thresholds) == 2000 - threshold.provenance.tuning_rows


def test_auto_prefers_a_method_that_adapts_and_says_why():
    threshold = calibrate(regressed(5000), method="auto")
    assert threshold.method in ("normalized", "relative", "cqr")
    assert f"chose {threshold.method}" in threshold.provenance.choice
    assert "absolute" in threshold.provenance.choice
    assert calibrate(classified(5000), method="auto").method == "lac"


def test_one_row_at_a_time_without_ids_still_draws_evenly():
    threshold, new = calibrate(classified(2000), method="aps", alpha=0.5), classified(400, seed=1).drop(columns="id")
    hits = [covered(conformal_cli.predict(new[row : row + 1], threshold))[0] for row in range(400)]
    assert np.mean(hits) == pytest.approx(0.5, abs=0.08)
