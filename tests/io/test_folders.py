"""Folders that hold more than their table, and inputs that change during a run."""

import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from support import regressed, save, write

from conformal_cli.io.files import FileSource

FRAME = regressed(200)[["id", "y", "pred"]]


@pytest.mark.parametrize(
    ("marker", "folder", "says"),
    [
        ("_delta_log/0.json", "day=1/hour=2", "Delta"),
        ("_delta_log/0.json", "Xq", "Delta"),
        (".hoodie/hoodie.properties", "2026/01/02", "Hudi"),
        ("asia/india/.hoodie_partition_metadata", "asia/india", "Hudi"),
        ("metadata/00001-a.metadata.json", "data/day=1", "Iceberg"),
        ("metadata/v1.metadata.json", "data/0101/1100/0010/11010011", "Iceberg"),
        ("_spark_metadata/0", "day=1", "streaming sink"),
        ("day=1/_started_7", "day=1", "no _committed_7"),
        ("day=1/_temporary/0/x", "day=1", "_temporary"),
    ],
)
def test_a_managed_table_is_refused_however_it_is_named(conformal, monkeypatch, marker, folder, says):
    files = [save(FRAME, f"job/{folder}/{part}.parquet") for part in "ab"]
    conformal("calibrate job")
    write(f"job/{marker}", "{}")
    os.symlink(f"job/{folder}", "link")
    for inputs in ("job", f"job/{folder}/", "'job/**/*.parquet'", " ".join(files), "link"):
        conformal(f"calibrate {inputs}", 3, says)
    conformal(f"calibrate {save(FRAME, 'a.csv')} --truth job/{folder}", 3, says)
    monkeypatch.chdir(f"job/{folder}")
    conformal("calibrate .", 3, says)


def test_files_that_merely_lie_near_a_table_are_read(conformal):
    write("job/_delta_log/0.json", "{}"), write("metadata/notes.json", "{}"), write("busy/_temporary/0/x", "")
    for name in ("job/export.csv", "job/exports/a.parquet", "data/a.parquet", "busy/a.parquet", "busy/day=1/a.csv"):
        conformal(f"calibrate {save(FRAME, name)}")
    conformal(f"calibrate {save(FRAME, 'job/part-0.parquet')}", 3, "Delta")


def test_only_committed_files_are_read(conformal):
    old = save(FRAME, "job/part-0-tid-7-a.parquet")
    write("job/_started_7", ""), write("job/_committed_7", json.dumps({"added": [Path(old).name], "removed": []}))
    write("job/_started_8", ""), write("job/_committed_vacuum5", "")
    conformal("calibrate job")
    new = save(FRAME, "job/part-0-tid-8-a.parquet")
    conformal(f"calibrate {new}", 3, "no _committed_8")
    write("job/_committed_8", json.dumps({"added": [Path(new).name], "removed": [Path(old).name]}))
    conformal("calibrate job", 3, [old, "replaced"])
    os.remove(old)
    conformal("calibrate job")


def test_hadoops_folder_marks_are_skipped(conformal):
    expected = conformal(f"calibrate {save(FRAME, 'job/day=1/hour=2/a.csv')} --by hour").json["thresholds"]
    write("job/day=1_$folder$", ""), write("job/day=1/hour=2_$folder$", "")
    for inputs in ("job", "'job/day=*'", "job/day=1 'job/day=1_$folder$'"):
        assert conformal(f"calibrate {inputs} --by hour").json["thresholds"] == expected


def saved(frame, name):
    if name.endswith(".npy"):
        np.save(name, frame.to_records(index=False))
    elif name.endswith(".npz"):
        np.savez(name, **frame)
    elif name.endswith(".json"):
        frame.to_json(name, orient="records")
    elif name.endswith(".feather"):
        frame.to_feather(name, chunksize=20)
    elif name.endswith(".arrows"):
        table = pa.Table.from_pandas(frame)
        with pa.ipc.new_stream(name, table.schema) as stream:
            stream.write_table(table, 20)
    else:
        save(frame, name)
    return name


@pytest.fixture
def interrupt(conformal, monkeypatch, small_chunks):
    """Makes `change` happen once `name` has given its first piece, or with `after_pass` its last."""
    conformal(f"calibrate {save(FRAME, 'cal.csv')} -o t.json")
    write("out.csv", "previous")
    small_chunks(rows=20, size=500)
    pieces = FileSource.pieces

    def arrange(name, change, after_pass=False):
        def interrupted(source, request):
            own = pieces(source, request)
            if source.name == name:
                yield from own if after_pass else [next(own)]
                change()
            yield from own

        # So that even a coarse clock gives the change another time.
        for path in Path().rglob("*"):
            os.utime(path, (0, 0))
        monkeypatch.setattr(FileSource, "pieces", interrupted)

    yield arrange
    assert Path("out.csv").read_text() == "previous"


NAMES = ["a.csv", "a.csv.gz", "a.jsonl", "a.json", "a.parquet", "a.feather", "a.arrows", "a.npy", "a.npz"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("change", ["cut", "rewritten"])
def test_an_input_that_changes_while_it_is_read(conformal, interrupt, name, change):
    saved(FRAME, name)
    interrupt(name, lambda: os.truncate(name, 0) if change == "cut" else saved(FRAME[::-1], name))
    conformal(f"predict {name} -t t.json -o out.csv", 1, f"{name} changed while")
    conformal(f"report cal.csv --truth {saved(FRAME, name)} -t t.json -o out.csv", 1, f"{name} changed while")


@pytest.mark.parametrize("name", NAMES)
def test_an_input_that_is_replaced_between_two_passes(conformal, interrupt, name):
    saved(FRAME, name), saved(FRAME[::-1], f"next_{name}")
    interrupt(name, lambda: os.replace(f"next_{name}", name), after_pass=True)
    conformal(f"split {name} --calibration out.csv --test test.csv", 1, f"{name} changed while")


def test_a_later_part_that_changes_before_its_turn(conformal, interrupt):
    save(FRAME, "job/1.csv"), save(FRAME, "job/2.csv")
    interrupt("job", lambda: write("job/2.csv", ""))
    conformal("predict job -t t.json -o out.csv", 1, "job/2.csv changed while")
