import csv
import hashlib
import io
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import classified, covered, regressed, save, write

SETS = """label,site,prediction_set,set_size
cat,a,cat,1
cat,a,dog,1
cat,b,cat|dog,2
dog,b,,0
dog,b,dog,1
,b,cat|dog|fox,3
"""


def test_figures_for_sets(conformal):
    report = conformal(f"report {write('sets.csv', SETS)} --by site --json").json
    (level,) = report["levels"]
    low, high = stats.binomtest(3, 5).proportion_ci()
    counts = {"rows": 6, "unlabelled": 1, "covered": 3, "coverage": 0.6, "coverage_low": low, "coverage_high": high}
    sizes = {"mean_set_size": 8 / 6, "empty": 1, "empty_rate": 1 / 6, "singleton_rate": 0.5, "singleton_error": 1 / 3}
    assert level["overall"] == pytest.approx(counts | sizes)
    assert [(own["class"], own["rows"], own["covered"]) for own in level["classes"]] == [("cat", 3, 2), ("dog", 2, 1)]
    assert [(own["group"], own["mean_set_size"]) for own in level["groups"]] == [
        ({"site": "a"}, 1),
        ({"site": "b"}, 1.5),
    ]
    assert [(own["size"], own["rows"], own["coverage"]) for own in level["sizes"]] == [
        (0, 1, 0),
        (1, 3, pytest.approx(2 / 3)),
        (2, 1, 1),
        (3, 1, None),
    ]
    assert all(own.keys() >= level["overall"].keys() for own in level["classes"] + level["groups"])


def test_figures_for_intervals(conformal):
    rows = ["1,1,0,2", "5,2,0,4", "-1,3,0,6", "9,0,-inf,inf", "1,3,,", ",4,0,8"]
    write("out.csv", "y,pred,interval_lower_80,interval_upper_80\n" + "\n".join(rows) + "\n")
    (level,) = conformal("report out.csv --json").json["levels"]
    overall = level["overall"]
    assert (level["alpha"], overall["covered"], overall["coverage"], overall["empty"], overall["unbounded"]) == (
        0.2,
        2,
        0.4,
        1,
        1,
    )
    assert overall["mean_width"] == 20 / 4
    assert overall["winkler"] == pytest.approx((2 + 4 + 10 + 6 + 10 + 20) / 4)
    assert [own["width"] for own in level["widths"]] == [
        "[2, 2.5)",
        "[4, 5)",
        "[6, 7)",
        "[8, 10)",
        "empty",
        "unbounded",
    ]


@pytest.mark.parametrize("frame", [classified, regressed])
def test_sums_do_not_depend_on_chunks_or_on_who_predicted(conformal, small_chunks, frame):
    conformal(f"calibrate {save(frame(400), 'cal.csv')} --by site --alpha 0.1 --alpha 0.3 -o t.json")
    conformal(f"predict {save(frame(300, seed=1), 'new.parquet')} -t t.json -o out.parquet")
    expected = conformal("report new.parquet -t t.json --json --check").json
    # Only raw scores have them.
    assert bool(expected.pop("probabilities", None)) == (frame is classified)
    small_chunks()
    assert conformal("report out.parquet -t t.json --json --check").json == expected
    assert [level["overall"]["covered"] for level in expected["levels"]] == [
        covered(pd.read_parquet("out.parquet"), end).sum() for end in ("_70", "_90")
    ]


def test_without_labels_sizes_remain(conformal):
    write("sets.csv", re.sub(r"(?m)^\w*,", "", SETS))
    overall = conformal("report sets.csv --json").overall
    assert (overall["rows"], overall["coverage"], overall["singleton_rate"]) == (6, None, 0.5)
    assert "No labels" in conformal("report sets.csv").out


def test_a_class_below_target_is_marked_even_in_a_bare_pipe(conformal):
    write("sets.csv", "label,prediction_set\n" + "ok,ok\n" * 3800 + "fraud,ok\n" * 415)
    out = conformal("report sets.csv").out
    assert re.search(r"(?m)^fraud +415 +0\.0% .* LOW$", out)
    assert not re.search(r"(?m)^ok .*LOW", out)


def test_plain_text_is_never_cut(conformal):
    name = "x" * 200
    out = conformal(f"report {write('sets.csv', SETS.replace('cat', name))}").out
    assert re.search(rf"(?m)^{name} +3 +0 +66\.7% +9\.4-99\.2%", out)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (SETS.replace("cat|dog,2", "cat,2"), "not the size of the set"),
        ("y,interval_lower,interval_upper\n1,3,2\n", "does not make an interval"),
        ("y,pred\n1,2\n", "no predictions"),
    ],
)
def test_changed_predictions_are_refused(conformal, text, says):
    conformal(f"report {write('sets.csv', text)}", 3, says)


def test_a_label_that_nearly_matches_a_member_is_a_miss_with_the_warning_of_a_threshold(conformal):
    write("sets.csv", SETS.replace("dog,b,dog", "Dog,b,dog"))
    conformal(f"calibrate {save(classified(50), 'a.csv')} -o t.json")
    warning = "sets.csv: the label 'Dog' differs from the class 'dog' only by case or punctuation"
    for line in ("report sets.csv --json", "report sets.csv --json -t t.json"):
        assert conformal(line, says=warning).json["levels"][0]["overall"]["covered"] == 2
        assert "differs" not in conformal(f"{line} --allow near-match").err


def test_another_threshold_is_noticed(conformal):
    write("sets.csv", SETS)
    conformal(f"calibrate {save(classified(50, classes=('a', 'b')), 'a.csv')} -o other.json")
    conformal("report sets.csv -t other.json", 3, "Check -t")
    conformal(f"calibrate {save(regressed(50), 'a.csv')} -o other.json")
    conformal("report sets.csv -t other.json", 3, "Check -t")
    conformal(f"calibrate {save(classified(50), 'a.csv')} --alpha 0.1,0.2 -o other.json")
    conformal("report sets.csv -t other.json", 3, "levels")


TIMES = pd.to_datetime(["2026-01-31 23:30", "2026-02-01 00:10", "2026-02-02 00:20", "2026-02-13 08:00"])


def timed(times, name="out.csv"):
    return save(pd.DataFrame({"ts": times, "y": 1, "interval_lower": 0, "interval_upper": 2}), name)


def period_rows(conformal, line):
    return {
        own["period"]: own["rows"] for own in conformal(f"report {line} --time ts --json").json["levels"][0]["periods"]
    }


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%MZ",
        "%Y-%m-%d",
        "%Y%m%d",
        "%d %b %Y",
        "%Y/%m/%d",
        " %Y-%m-%d ",
    ],
)
def test_dates_as_people_write_them(conformal, spelling):
    assert period_rows(conformal, f"{timed(TIMES.strftime(spelling))} --every month") == {"2026-01": 1, "2026-02": 3}


def test_periods(conformal):
    timed(TIMES, "out.parquet")
    assert period_rows(conformal, "out.parquet --every week") == {"2026-01-26": 2, "2026-02-02": 1, "2026-02-09": 1}
    assert next(iter(period_rows(conformal, "out.parquet --every hour"))) == "2026-01-31T23:00"
    tokyo = TIMES.tz_localize("Asia/Tokyo")
    assert (
        period_rows(conformal, timed(tokyo))
        == period_rows(conformal, timed(tokyo, "out.parquet"))
        == {"2026-01-31": 2, "2026-02-01": 1, "2026-02-12": 1}
    )
    conformal(f"report {timed(TIMES.as_unit('ms').asi8)} --time ts", 3, "--time-format epoch")
    assert period_rows(conformal, "out.csv --every month --time-format epoch") == {"2026-01": 1, "2026-02": 3}
    conformal(f"report {timed(['01/02/2026', '03/04/2026'])} --time ts", 3, "--time-format")
    assert period_rows(conformal, "out.csv --every month --time-format %d/%m/%Y") == {"2026-02": 1, "2026-04": 1}
    conformal(f"report {timed(['2026-01-01'] * 3 + ['soon'])} --time ts", 3, ["row 4", "'soon'"])


HOSTILE = [
    "<script>alert(1)</script>",
    "=1+1",
    "@cmd",
    "a|b",
    "[x](http://x.example)",
    "\x1b[31mred",
    "$a_b$",
    "`c` *d*",
    "日本語",
]


@pytest.fixture
def hostile(conformal):
    frame = classified(900, classes=HOSTILE).assign(**{"<i>g": np.resize(HOSTILE, 900), "ts": np.resize(TIMES, 900)})
    conformal(f"calibrate {save(frame, 'cal.parquet')} --by '<i>g' -o t.json")
    return f"report {save(frame[1:], '<b>.parquet')!r} -t t.json --time ts --every month"


def test_users_text_stays_text_in_csv_markdown_and_plain(conformal, hostile):
    assert "\x1b" not in conformal(hostile).out
    rows = list(csv.DictReader(io.StringIO(conformal(f"{hostile} --to csv").out)))
    assert {row["slice"] for row in rows} == {"overall", "class", "group", "period", "size"}
    assert {"'=1+1", "'@cmd", "\\x1b[31mred"} < {row["name"] for row in rows}
    markdown = conformal(f"{hostile} --to markdown").out
    assert not re.search(r"[<\x1b]|(?<!\\)[\[`$]|http:/", markdown)
    tables = [block.splitlines() for block in markdown.split("\n\n") if block.startswith("|")]
    assert all(len({len(re.findall(r"(?<!\\)\|", line)) for line in table}) == 1 for table in tables)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def test_the_html_is_one_offline_page_that_opens_with_the_statement(conformal, hostile):
    conformal(f"{hostile} -o report.html")
    page = Page(Path("report.html").read_text())
    assert page.tags.count("svg") == 5
    assert not {"script", "i", "b", "img", "link", "a"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    statement = page.text[: page.text.index("Overall")]
    digests = [hashlib.sha256(Path(name).read_bytes()).hexdigest() for name in ("<b>.parquet", "t.json")]
    for words in (
        "Target coverage",
        "Verified coverage",
        "Mean set size",
        "899",
        "lac",
        "each group",
        "exchangeable",
        *digests,
    ):
        assert words in statement
    assert all(name.replace("\x1b", "\\x1b") in page.text for name in HOSTILE)
    assert "not a claim of compliance" in page.text


def test_model_columns_named_for_a_file_of_predictions_get_a_warning(conformal):
    conformal(f"calibrate {save(regressed(99), 'cal.csv')} -o t.json")
    conformal(f"predict {save(regressed(50, 1), 'new.csv')} -t t.json -o out.csv")
    conformal(
        "report out.csv -t t.json --lower pred_lo --upper pred_hi",
        says=["interval_lower", "leave out --lower, --upper"],
    )
    assert not conformal("report new.csv -t t.json --pred pred").err


@pytest.mark.parametrize("table", ["sizes", "widths"])
def test_every_table_weighs_coverage_by_example(conformal, table):
    rng = np.random.default_rng(0)
    visits = np.where(rng.random(200) < 0.1, 40, 2)
    who = np.repeat(np.arange(200), visits)
    rows = pd.DataFrame({"who": who, "size": rng.integers(1, 3, len(who)), "weight": 1 / visits[who]})
    rows["held"] = rng.random(len(rows)) < np.where(visits[who] > 2, 0.4, 0.95)
    if table == "sizes":
        written = {"label": np.where(rows.held, "a", "c"), "prediction_set": rows["size"].map({1: "a", 2: "a|b"})}
    else:
        widths = 2 ** rng.uniform(0, 8, len(rows))
        written = {"label": np.where(rows.held, 0.5, -1), "interval_lower": 0, "interval_upper": widths}
    line = f"report {save(pd.DataFrame({'who': who, **written}), 'rows.csv')} --example who"
    slices = conformal(f"{line} --json").json["levels"][0][table]
    assert sum(figures["rows"] for figures in slices) == len(rows)
    for figures in slices:
        if table == "sizes":
            own = rows[rows["size"] == figures["size"]]
        else:
            low, high = map(float, figures["width"].strip("[)").split(","))
            own = rows[(low <= widths) & (widths < high)]
        assert figures["coverage"] == pytest.approx(np.average(own.held, weights=own.weight))
        assert figures["coverage"] > own.held.mean() + 0.1
        assert (figures["examples"], figures["covered"]) == (own.who.nunique(), own.held.sum())
    assert "other figures are per row" in " ".join(conformal(line).out.split())
