"""Classes keep their order and their type between calibration and the Python API."""

import numpy as np
import pandas as pd
import pytest
from support import calibrate, classified, probabilities, regressed, save, shell

import conformal_cli
from conformal_cli import DataError, UsageError
from conformal_cli.errors import command_line

BY_NAME, BY_RANK = ["high", "low", "medium", "none"], ["none", "low", "medium", "high"]


def graded(rows, seed):
    """With the columns sorted by name, as a library has them."""
    return classified(rows, seed, BY_NAME, sharp=1)


@pytest.mark.parametrize("flags", [{"probs": [f"p_{name}" for name in BY_RANK]}, {"classes": BY_RANK}])
def test_a_bare_array_that_could_be_in_two_orders_is_refused(flags):
    threshold = conformal_cli.Threshold.from_json(calibrate(graded(300, 0), **flags).to_json())
    new = graded(50, 1)
    for bare in (probabilities(new), probabilities(new)[0].tolist()):
        with pytest.raises(DataError, match="names each class"):
            threshold.sets(bare)
    marks = threshold.sets(pd.DataFrame(probabilities(new), columns=BY_NAME))
    assert [list(np.array(BY_RANK)[row]) for row in marks] == list(conformal_cli.predict(new, threshold).prediction_set)


@pytest.mark.parametrize("as_vector", [False, True])
def test_the_ordinal_order_is_given_apart_from_the_columns(as_vector):
    old, new = graded(500, 0), graded(2000, 1)
    rows = {"probs": probabilities(old), "label": old.label} if as_vector else old
    flags = {"method": "ordinal", "classes": BY_NAME if as_vector else None}
    with pytest.raises(DataError, match="--order LOWEST"):
        calibrate(rows, **flags)
    with pytest.raises(DataError, match="each class once"):
        calibrate(rows, **flags, order=BY_RANK[1:])
    threshold = conformal_cli.Threshold.from_json(calibrate(rows, **flags, order=BY_RANK).to_json())
    assert threshold.classes == BY_NAME
    marks = threshold.sets(probabilities(new))[:, [BY_NAME.index(name) for name in BY_RANK]]
    ranked = [f"p_{name}" for name in BY_RANK]
    assert np.array_equal(marks, calibrate(old[["label", *ranked]], method="ordinal").sets(new[ranked].to_numpy()))
    assert (np.abs(np.diff(marks.astype(int), prepend=0, append=0)).sum(axis=1) == 2).all()


def test_only_ordinal_takes_an_order():
    with pytest.raises(UsageError, match="--order needs the method ordinal"):
        calibrate(graded(100, 0), order=BY_RANK)
    binary = {"prob": [0.2, 0.8, 0.6, 0.3] * 10, "label": [0, 1, 0, 1] * 10}
    with pytest.raises(UsageError, match="--order needs the method ordinal"):
        calibrate(binary, method="venn-abers", order=BY_RANK)


def test_venn_abers_speaks_of_the_positive_class_and_keeps_the_order():
    old, new = (classified(500, seed, ("bad", "good")) for seed in (0, 1))
    threshold = calibrate(old, method="venn-abers", per_class=True, positive="bad")
    reordered = calibrate(old, method="venn-abers", per_class=True, classes=["good", "bad"])
    assert "high for class bad" in threshold.guarantee
    assert np.array_equal(threshold.sets(probabilities(new)), reordered.sets(new[["p_bad", "p_good"]])[:, ::-1])
    found, expected = (conformal_cli.predict(new, own, probabilities=True) for own in (threshold, reordered))
    calibrated = list(expected.filter(like="calibrated"))
    pd.testing.assert_frame_equal(found[calibrated], expected[calibrated])
    figures = [conformal_cli.report(new, own).to_dict()["probabilities"] for own in (threshold, reordered)]
    assert figures[0] == figures[1]
    with pytest.raises(DataError, match="--positive 'bad' or --positive 'good'"):
        calibrate(old, method="venn-abers", positive="ugly")


@pytest.mark.parametrize("through", [None, "old.csv", "old.parquet"])
@pytest.mark.parametrize("classes", [(0, 1), (0.0, 1.0), (False, True), (-1, 5, 20), (0.5, 1.0, 1.5), ("01", "02")])
def test_members_and_decisions_have_the_type_of_the_labels(classes, through):
    old, new = (classified(400, seed, classes) for seed in (0, 1))
    threshold = calibrate(save(old, through) if through else old)
    result = conformal_cli.predict(new, threshold, route=True)
    assert {type(member) for members in result.prediction_set for member in members} == {type(classes[0])}
    held = [label in members for label, members in zip(result.label, result.prediction_set, strict=True)]
    overall = conformal_cli.report(result, threshold).to_dict()["levels"][0]["overall"]
    assert np.mean(held) == pytest.approx(overall["coverage"]) == pytest.approx(0.9, abs=0.06)
    auto = result[result.route == "auto"]
    assert (auto.decision != auto.label).mean() == pytest.approx(overall["auto_error"])
    assert result.decision.isna().equals(result.route == "review")


def test_classes_that_labels_only_number_stay_text():
    rows = classified(300, 0, (0, 1, 2))
    threshold = calibrate({"probs": probabilities(rows), "label": rows.label}, classes=["cat", "dog", "fox"])
    new = pd.DataFrame({"probs": [[0.98, 0.01, 0.01]]})
    assert conformal_cli.predict(new, threshold).prediction_set[0] == ["cat"]


def test_a_level_may_come_as_an_array_of_one():
    rows = classified(300)
    threshold = calibrate(rows, alpha=np.array([0.1, 0.2]))
    expected = threshold.sets(probabilities(rows), alpha=0.2)
    for alpha in (np.array([0.2]), np.array(0.2), np.float32(0.2), [0.2]):
        assert np.array_equal(threshold.sets(probabilities(rows), alpha=alpha), expected)
    with pytest.raises(UsageError, match="one level at a time"):
        threshold.sets(probabilities(rows), alpha=np.array([0.1, 0.2]))
    with pytest.raises(UsageError, match="one level at a time"):
        calibrate(regressed(99)).intervals(1.0, alpha=np.array([0.1, 0.2]))
    for option in ("per_class", "side"):
        with pytest.raises(UsageError):
            calibrate(rows, **{option: np.array([1, 0])})


def test_quantile_levels_that_went_through_float32(conformal):
    rows = regressed(300)
    grid = {str(float(np.float32(level))): rows.pred + 10 * (level - 0.5) for level in (0.1, 1 / 3, 0.9)}
    conformal(f"calibrate {save(rows[['y']].assign(**grid), 'a.csv')} --quantile-columns '0.*' --alpha 0.2 -o t.json")
    conformal("predict a.csv -t t.json --quantiles 0.2", 2, "0.1, 0.33333334, 0.9")
    assert "quantile_0.1," in conformal("predict a.csv -t t.json --quantiles 0.1,0.33333334,0.9").out


def test_printed_commands_can_be_pasted(conformal):
    words = ["a b", "it's", "$(echo no); `echo no`", "tab\t'\\n", "line\nbreak", "\x1b[31m1", "no\u00a0break é", ""]
    assert command_line(words).isprintable()
    assert shell(command_line(["printf", "%s\\0", *words])).stdout.split("\0")[:-1] == words
    save(regressed(99)[["y", "pred"]].rename(columns={"pred": "predicted\nprice"}), "a.csv")
    line = conformal("inspect a.csv --pred 'predicted\nprice'").out.splitlines()[-1]
    assert shell(line).returncode == 0
    items = save(pd.DataFrame({"my; query": "a", "score": [1, 2]}), "items.csv")
    flags = f"--truth {save(pd.DataFrame({'my; query': ['a'], 'label': 1}), 'b.csv')} --id 'my; query'"
    conformal(f"calibrate {items} --method hit --example 'my; query' {flags}", 3, "--id 'my; query,COL'")
