import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from support import PETS, calibrate, classified, probabilities, regressed

import conformal_cli
from conformal_cli import ConformalWarning, DataError, Threshold, UsageError
from conformal_cli.kinds.table import kind_named

pytestmark = pytest.mark.filterwarnings("ignore::conformal_cli.ConformalWarning")
CELLS = [{}, {"by": "site"}, {"weight": "w"}, {"alpha": [0.2, 0.05]}]


def as_marks(sets, classes):
    return np.array([[name in members for name in classes] for members in sets])


def with_weights(frame):
    return frame.assign(w=np.random.default_rng(0).uniform(0.5, 2, len(frame)))


@pytest.mark.parametrize("method", kind_named("classification").methods)
@pytest.mark.parametrize(
    "options", [*CELLS, {"per_class": True}, {"param": "temperature=fit"}, {"by": "p_c1:2"}], ids=str
)
@pytest.mark.parametrize(("count", "dtype"), [(3, "float64"), (20, "float32")])
def test_sets_are_those_of_predict(method, options, count, dtype):
    if method == "ordinal" and "per_class" in options:
        pytest.skip("refused, since it would leave gaps")
    classes = [f"c{place}" for place in reversed(range(count))]
    threshold = calibrate(with_weights(classified(600, classes=classes)), method=method, **options)
    new = with_weights(classified(80, 1, classes)).astype({f"p_{name}": dtype for name in classes})
    expected = conformal_cli.predict(new, threshold).filter(like="prediction_set")
    for alpha, column in zip(threshold.alphas, expected, strict=True):
        marks = as_marks(expected[column], classes)
        np.testing.assert_array_equal(threshold.sets(probabilities(new), alpha=alpha, columns=new), marks, strict=True)
        row = threshold.sets(probabilities(new)[7], alpha=alpha, columns={"site": new.site[7], "w": new.w[7]})
        np.testing.assert_array_equal(row, marks[7], strict=True)


@pytest.mark.parametrize("method", kind_named("regression").methods)
@pytest.mark.parametrize("options", [*CELLS, {"side": "upper"}, {"min": 0, "max": 150}], ids=str)
@pytest.mark.parametrize("stored", ["float64", "float32", "rounded"])
def test_intervals_are_those_of_predict(method, options, stored):
    def rows(count, seed):
        frame = with_weights(regressed(count, seed))
        return (
            frame.round(1)
            if stored == "rounded"
            else frame.astype(dict.fromkeys(frame.filter(regex="pred|sigma"), stored))
        )

    threshold = calibrate(rows(600, 0), method=method, **options)
    new = rows(80, 1)
    expected = conformal_cli.predict(new, threshold).filter(like="interval_").to_numpy().T.reshape(-1, 2, 80)
    outputs = {role.name: new[name].to_numpy() for role, name in threshold.columns.roles.items() if name != "w"}
    for alpha, ends in zip(threshold.alphas, expected, strict=True):
        np.testing.assert_array_equal(threshold.intervals(**outputs, alpha=alpha, columns=new), ends, strict=True)
        one_row = {name: values[7] for name, values in outputs.items()}
        lower, upper = threshold.intervals(**one_row, alpha=alpha, columns=dict(new.loc[7]))
        assert (type(lower), lower, upper) == (float, *ends[:, 7])


def test_bins_of_the_prediction_need_no_other_column():
    threshold = calibrate(regressed(600), by="pred:3")
    new = regressed(50, 1)
    np.testing.assert_array_equal(
        threshold.intervals(new.pred)[1], conformal_cli.predict(new, threshold).interval_upper
    )


def test_a_mapping_of_arrays_calibrates_as_its_table_does():
    frame = classified(300)
    expected = calibrate(frame).thresholds
    assert calibrate({"probs": probabilities(frame), "label": frame.label}, classes=PETS).thresholds == expected
    assert calibrate({name: frame[name].tolist() for name in frame}).thresholds == expected
    swapped = np.asfortranarray(probabilities(frame)).astype(">f8")
    assert calibrate({"probs": swapped, "label": frame.label.to_numpy(str)}, classes=PETS).thresholds == expected


@pytest.mark.parametrize(
    ("columns", "error", "says"),
    [
        ({"pred": [1.0, 2.0], "y": [1.0]}, DataError, "different numbers of rows"),
        ({"pred": pd.Series([1.0, 2.0]), "y": pd.Series([1.0, 2.0], [1, 0])}, DataError, "different indexes"),
        ({"pred": 1.0, "y": 2.0}, UsageError, "value for each row"),
        ({"probs": pd.DataFrame({"b": [0.5], "a": [0.5]}), "y": ["a"]}, UsageError, "names would be lost"),
        ({"pred": np.ma.masked_equal([1.5, 2.5], 2.5), "y": [1.5, 2.0]}, DataError, "row 2"),
        ({"pred": np.zeros((2, 2, 2)), "y": [1.0, 2.0]}, DataError, "3 dimensions"),
        ({}, DataError, "no columns"),
    ],
)
def test_a_mapping_that_is_no_table_is_refused(columns, error, says):
    with pytest.raises(error, match=says):
        calibrate(columns)


def test_named_probabilities_are_read_by_name():
    threshold = calibrate(classified(300))
    new = classified(40, 1)
    expected = threshold.sets(probabilities(new))
    backwards = new[["p_fox", "p_dog", "p_cat"]]
    by_class = backwards.set_axis(["fox", "dog", "cat"], axis=1)
    assert (threshold.sets(backwards) == expected).all()
    assert (threshold.sets(by_class) == expected).all()
    for row in range(5):
        assert (threshold.sets(by_class.loc[row]) == expected[row]).all()
        assert (threshold.sets(dict(by_class.loc[row])) == expected[row]).all()
    assert (threshold.sets(next(by_class.itertuples(index=False))) == expected[0]).all()
    with pytest.raises(DataError, match="names would be lost"):
        threshold.sets([by_class.loc[0]])
    with pytest.raises(DataError, match="but the classes are"):
        threshold.sets(backwards.set_axis(["a", "b", "c"], axis=1))


@pytest.mark.parametrize("method", ["lac", "aps", "recall"])
@pytest.mark.parametrize("positive", ["no", "yes"])
def test_one_probability_for_each_row(method, positive):
    frame = classified(300, classes=("no", "yes"))
    rows = frame[["label"]].assign(p=frame[f"p_{positive}"])
    threshold = calibrate(rows, positive=positive, method=method)
    expected = as_marks(conformal_cli.predict(rows, threshold).prediction_set, threshold.classes)
    assert (threshold.sets(rows.p) == expected).all()
    assert (threshold.sets(rows[["p"]].to_numpy()) == expected).all()
    assert threshold.sets(rows.p[3]).tolist() == expected[3].tolist()
    if method != "recall":
        assert (threshold.sets(frame[["p_yes", "p_no"]].set_axis(["yes", "no"], axis=1)) == expected).all()
        with pytest.raises(DataError, match="two rows"):
            threshold.sets([0.3, 0.7])
        # The order of a model's two columns is not known, since calibration saw only one.
        with pytest.raises(DataError, match=f"one number, that of '{positive}'"):
            threshold.sets([[0.99, 0.01]])
    assert threshold.sets(pd.Series({"p": rows.p[3]})).tolist() == expected[3].tolist()
    with pytest.raises(DataError, match="has the names"):
        threshold.sets(pd.Series({"p": 0.99, "id": 1}))


def test_logits():
    frame = classified(300)
    logits = np.log(probabilities(frame)) + 3
    threshold = calibrate({"logits": logits, "label": frame.label}, classes=PETS, logits=True, method="aps")
    expected = conformal_cli.predict({"logits": logits}, threshold)["prediction_set"].to_pylist()
    assert (threshold.sets(logits) == as_marks(expected, PETS)).all()
    with pytest.raises(DataError, match="should hold logits"):
        threshold.sets(probabilities(frame)[0])


def test_draws_that_follow_the_id_need_it():
    frame = classified(400)
    frame[["p_cat", "p_dog", "p_fox"]] = np.random.default_rng(0).multinomial(4, probabilities(frame)) / 4
    threshold = calibrate(frame, method="aps", alpha=0.3)
    expected = as_marks(conformal_cli.predict(frame, threshold).prediction_set, PETS)
    assert (threshold.sets(probabilities(frame), ids=frame.id) == expected).all()
    assert all((threshold.sets(probabilities(frame)[row], ids=str(row)) == expected[row]).all() for row in range(20))
    assert threshold.sets(probabilities(frame), ids="none").sum() > expected.sum()
    with pytest.raises(UsageError, match="Pass ids="):
        threshold.sets(probabilities(frame))


def test_ready_made_scores_serve_either():
    threshold = calibrate({"nonconformity": np.arange(1, 20) / 40})
    assert threshold.sets([[0.6, 0.3, 0.1], [0.5, 0.5, 0.0]]).tolist() == [[True, False, False], [False] * 3]
    assert threshold.intervals(2) == (1.55, 2.45)
    with pytest.raises(DataError, match="not 1 - p"):
        calibrate({"nonconformity": np.arange(1, 20)}).sets([0.5, 0.5])


def test_an_unseen_group_is_warned_of():
    threshold = calibrate(regressed(300), by="site")
    with pytest.warns(ConformalWarning, match="never saw") as caught:
        assert threshold.intervals(50.0, columns={"site": "east"}) == (-np.inf, np.inf)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("probs", "says"),
    [
        ([[0.2, 0.3, 0.5], [0.2, 0.3, 0.4]], "row 2: .* do not sum to 1"),
        ([0.5, np.nan, 0.5], "row 1"),
        ([0.5, None, 0.5], "row 1"),
        ([1.2, -0.2, 0.0], "not a probability"),
        (np.ma.masked_equal([0.2, 0.3, 0.5], 0.3), "row 1"),
        ([0.5, 0.5], "has 2 values in a row"),
        (np.full((3, 5), 1 / 3), "has 5 values in a row"),
        (np.full((2, 2, 3), 1 / 3), "shape"),
        (["0.2", "0.3", "0.5"], "Give it numbers"),
        ([[0.5, 0.5], [1.0]], "not an array of numbers"),
    ],
)
def test_bad_probabilities_are_refused(probs, says):
    with pytest.raises(DataError, match=says):
        calibrate(classified(99)).sets(probs)


@pytest.mark.parametrize(
    ("made_with", "given", "error", "says"),
    [
        ({}, {"pred": [1.0, np.inf]}, DataError, "row 2, column 'pred'"),
        ({}, {"pred": np.nan}, DataError, "a number is needed"),
        ({}, {"pred": np.ones((3, 2))}, DataError, "shape"),
        ({}, {"pred": 1.0, "sigma": 1.0}, UsageError, "no use for sigma"),
        ({}, {"pred": 1.0, "sigmas": 1.0}, UsageError, "not a model's output"),
        ({}, {"pred": pd.Series({"pred": 50.0, "g": 1})}, DataError, "named values"),
        ({}, {"pred": pd.DataFrame({"y": [1.0]})}, DataError, "named values"),
        ({"by": "site"}, {"pred": 1.0, "columns": {"site": 2**70}}, DataError, "cannot be read"),
        ({}, {}, UsageError, "Pass pred="),
        ({}, {"pred": 1.0, "alpha": 0.2}, UsageError, "no level 0.2"),
        ({"alpha": [0.1, 0.2]}, {"pred": 1.0}, UsageError, "several levels"),
        ({"method": "normalized"}, {"pred": 1.0}, UsageError, "Pass sigma="),
        ({"method": "normalized"}, {"pred": [1.0, 2.0], "sigma": [1.0, 0.0]}, DataError, "row 2, column 'sigma'"),
        ({"method": "normalized"}, {"pred": [1.0, 2.0], "sigma": [1.0]}, DataError, "different numbers of rows"),
        (
            {"method": "normalized"},
            {"pred": pd.Series([1, 2]), "sigma": pd.Series([1, 2], [1, 0])},
            DataError,
            "indexes",
        ),
        ({"method": "relative"}, {"pred": -1.0}, DataError, "not above 0"),
        ({"by": "site"}, {"pred": 1.0}, UsageError, "needs the column 'site'"),
        ({"by": "site"}, {"pred": 1.0, "columns": {"site": ["north", "south"]}}, DataError, "different numbers"),
    ],
)
def test_bad_predictions_are_refused(made_with, given, error, says):
    with pytest.raises(error, match=says):
        calibrate(regressed(200), **made_with).intervals(**given)


def test_the_other_kind_of_threshold_is_refused():
    with pytest.raises(UsageError, match="gives no intervals"):
        calibrate(classified(99)).intervals(1.0)
    with pytest.raises(UsageError, match="gives no sets"):
        calibrate(regressed(99)).sets([0.5, 0.5])


def test_no_rows_and_a_computed_alpha():
    assert calibrate(classified(99)).sets(np.empty((0, 3)), alpha=1 - 0.9).shape == (0, 3)
    assert calibrate(regressed(99)).intervals([])[0].shape == (0,)


def test_the_input_is_left_as_it_was_and_the_threshold_can_still_be_copied():
    threshold = calibrate(regressed(99), min=0)
    pred = np.array([1.0, 50.0])
    ends = threshold.intervals(pred)
    assert pred.tolist() == [1.0, 50.0]
    for other in (
        pickle.loads(pickle.dumps(threshold)),
        copy.deepcopy(threshold),
        Threshold.from_json(threshold.to_json()),
    ):
        np.testing.assert_array_equal(other.intervals(pred), ends)
    assert threshold.changed(min=0.5).intervals(pred)[0][0] == 0.5


def test_threads_can_share_a_threshold():
    text = calibrate(classified(400), method="raps", by="site").to_json()
    batches = [classified(200, seed) for seed in range(24)]

    def apply(threshold):
        return lambda batch: threshold.sets(probabilities(batch), columns=batch).tolist()

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(apply(Threshold.from_json(text)), batches))
    assert together == list(map(apply(Threshold.from_json(text)), batches))


def test_a_long_input_is_checked_to_its_end():
    threshold = calibrate(regressed(99).round(2))
    pred = regressed(25_000, 1).pred.round(2).to_numpy(copy=True)
    expected = conformal_cli.predict({"pred": pred}, threshold)
    np.testing.assert_array_equal(threshold.intervals(pred), [expected["interval_lower"], expected["interval_upper"]])
    pred[-1] = np.nan
    with pytest.raises(DataError, match="row 25000"):
        threshold.intervals(pred)


def test_recall_of_one_class_among_a_vector():
    frame = classified(300, classes=("0", "1"))
    probs = probabilities(frame)
    threshold = calibrate({"probs": probs, "label": frame.label.astype(int)}, method="recall")
    expected = conformal_cli.predict({"probs": probs}, threshold)["keep"].to_pylist()
    assert threshold.sets(probs)[:, 0].tolist() == threshold.sets(probs[:, 1])[:, 0].tolist() == expected


@pytest.mark.parametrize("dtype", [int, bool, float])
@pytest.mark.parametrize("classes", [None, list("abcd")])
def test_a_matrix_of_labels_is_a_mark_for_each_class(dtype, classes):
    rng = np.random.default_rng(0)
    probs = rng.beta(1, 2, (400, 4))
    marks = rng.random((400, 4)) < probs
    columns = {f"{prefix}_{place}": own[:, place] for prefix, own in (("p", probs), ("y", marks)) for place in range(4)}
    expected = calibrate(columns, method="recall", label="y_*")
    rows = {"probs": probs, "label": marks.astype(dtype)}
    threshold = calibrate(rows, method="recall", classes=classes)
    assert threshold.thresholds == expected.thresholds
    hits = (threshold.sets(probs) & marks).sum(axis=1)[marks.any(axis=1)] / marks.sum(axis=1)[marks.any(axis=1)]
    report = conformal_cli.report(rows, threshold).to_dict()
    assert report["levels"][0]["overall"]["recall"] == pytest.approx(hits.mean())


def test_a_matrix_of_two_labels_named_0_and_1_is_refused():
    with pytest.raises(DataError, match="a 0 or 1 for each label"):
        calibrate({"probs": np.full((40, 2), 0.4), "label": np.tile([[0, 1], [1, 1]], (20, 1))}, method="recall")


def test_series_of_labels_in_another_order_are_not_joined_by_position():
    rows = regressed(99)
    with pytest.raises(DataError, match="index"):
        calibrate({"pred": rows.pred}, truth={"label": rows.y[::-1]})
    by_id = rows.set_index("id")
    assert calibrate({"pred": by_id.pred}, truth={"y": by_id.y[::-1]}).thresholds == calibrate(rows).thresholds
