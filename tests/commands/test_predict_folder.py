"""`predict -o FOLDER/`."""

import errno
import gzip
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import COMMAND, classified, leftovers, regressed, save, write

import conformal_cli
from conformal_cli.io import part_scan
from conformal_cli.io.outputs import FolderOutput, Output
from conformal_cli.prediction import ChunkPredictor

FRAME = classified(300)


def in_parts(frame, ending="csv", count=3):
    size = len(frame) // count
    return [save(frame[size * place : size * (place + 1)], f"in/{place}.{ending}") for place in range(count)]


def tree(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def parts_in(folder):
    return {path for path in tree(folder) if not path.startswith("_conformal/")}


def joined(folder):
    return pd.concat(map(pd.read_csv, sorted(Path(folder).glob("*.csv"))), ignore_index=True)


@pytest.fixture(params=["threads", "processes"])
def workers(request, monkeypatch):
    if request.param == "processes" and sys.platform != "linux":
        pytest.skip("only Linux forks")
    monkeypatch.setattr(part_scan, "can_fork", lambda: request.param == "processes")
    return request.param


@pytest.fixture
def earlier(conformal):
    """A folder from an earlier run, which must outlive the test."""
    conformal(f"calibrate {save(FRAME, 'cal.csv')} -o t.json")
    conformal("predict cal.csv -t t.json -o out/")
    in_parts(FRAME)
    before = tree("out")
    yield
    assert (tree("out"), leftovers()) == (before, [])


@pytest.mark.parametrize("ending", ["parquet", "csv.gz", "jsonl"])
def test_each_part_keeps_its_name_and_partition_and_reads_back(conformal, ending):
    expected = set()
    for (site, half), rows in FRAME.groupby(["site", FRAME.id % 2]):
        path = f"site={site}%2F1/n{half}.{ending}"
        save(rows.drop(columns="site"), f"in/{path}")
        expected.add(path)
    conformal("calibrate in --by site --method aps -o t.json")
    conformal("predict in -t t.json -o one.parquet")
    for inputs in ("in", "in/site=north%2F1 in/site=south%2F1"):
        conformal(f"predict {inputs} -t t.json -o out/")
        assert parts_in("out") == expected
        reports = [conformal(f"report {name} -t t.json --by site --json").json for name in ("out", "one.parquet")]
        assert reports[0]["levels"] == reports[1]["levels"]
    conformal("predict in/site=north%2F1 -t t.json -o out/")
    assert parts_in("out") == {f"n0.{ending}", f"n1.{ending}"}


def test_formats_clashing_names_and_empty_parts(conformal):
    conformal(f"calibrate {save(FRAME, 'in/a/x.csv')} -o t.json")
    save(FRAME[:0], "in/b/x.csv"), save(FRAME[:0], "in/c/x.csv")
    for flags, ending in (("out/", "csv"), ("out/ --to jsonl", "jsonl"), ("out.parquet/", "parquet")):
        conformal(f"predict in -t t.json -o {flags}")
        folder = flags.split()[0]
        assert parts_in(folder) == {f"part-0000{place}.{ending}" for place in range(3)}
        assert conformal(f"report {folder} --json").overall["rows"] == 300


@pytest.mark.parametrize("threads", [2, 8])
def test_rows_rejects_and_warnings_are_those_of_one_file(conformal, small_chunks, monkeypatch, workers, threads):
    conformal(f"calibrate {save(FRAME, 'cal.csv')} --by site -o t.json")
    new = FRAME.assign(site=FRAME.site.mask(FRAME.id % 40 == 0, "west"), p_cat=FRAME.p_cat.mask(FRAME.id % 9 == 0))
    in_parts(new.assign(day=np.where(new.id % 7, "2026-01-02", "2026-01-01")))
    small_chunks(size=900)
    monkeypatch.setattr(part_scan, "_HELD_REJECT_BYTES", 500)
    line = f"predict in -t t.json --threads {threads} --time day --since 2026-01-02 --verbose"
    whole = conformal(f"{line} -o one.csv --review seen.csv --rejects a.csv", says=["bad rows", "never saw"])
    assert conformal(f"{line} -o out/ --review seen/ --rejects b.csv").err == whole.err
    assert Path("a.csv").read_text() == Path("b.csv").read_text()
    assert joined("out").equals(pd.read_csv("one.csv"))
    assert joined("seen").equals(pd.read_csv("seen.csv"))


def test_false_discoveries_are_held_over_all_parts(conformal, workers):
    scores = pd.DataFrame({"score": np.random.default_rng(0).normal(size=900)})
    conformal(f"calibrate {save(scores[300:], 'cal.csv')} --method outlier --keep-scores -o t.json")
    in_parts(scores[:300].assign(score=scores.score[:300] + np.where(np.arange(300) < 60, 2.5, 0)))
    for output in ("out/", "one.csv"):
        conformal(f"predict in -t t.json --fdr 0.2 -o {output}")
    assert joined("out").equals(pd.read_csv("one.csv"))


def test_sixteen_parts_are_at_work_at_once(conformal, monkeypatch, workers):
    in_parts(regressed(320), "parquet", 16)
    conformal("calibrate in -o t.json")
    meeting, read = multiprocessing.Barrier(16, timeout=30), ChunkPredictor.read

    def together(predictor, chunk):
        if len(chunk):
            meeting.wait()
        return read(predictor, chunk)

    monkeypatch.setattr(ChunkPredictor, "read", together)
    conformal("predict in -t t.json -o out/ --threads 16")
    assert len(pd.read_parquet("out")) == len(pl.read_parquet("out")) == 320


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("in -o out/ --online", "--online takes all rows"),
        ("in -o out/ --hardest 5", "--hardest takes all rows"),
        ("in -o out/ --review seen.csv", "both be folders"),
        ("in -o out/ --review out/seen/", "replaced whole"),
        ("in -o out/ --rejects out/bad.csv", "replaced whole"),
        ("out -o out/", "holds the input"),
        ("cal.csv -o in/", "did not write"),
        ("in -o ./", "holds the input"),
    ],
)
def test_refusals(conformal, earlier, flags, says):
    conformal(f"predict {flags} -t t.json", 2, says)
    assert len(tree("in")) == 3


def test_data_in_memory_has_no_parts(earlier):
    with pytest.raises(conformal_cli.UsageError, match="in memory"):
        conformal_cli.predict(FRAME, "t.json", output="out/")


def test_the_first_bad_row_is_named_and_the_old_folder_kept(conformal, earlier, workers):
    in_parts(FRAME.assign(p_cat=FRAME.p_cat.mask(FRAME.id.isin([199, 200]))))
    error = conformal("predict in -t t.json -o out/ --threads 3", 3, "in/1.csv, row 100").err
    assert conformal("predict in -t t.json -o one.csv", 3).err == error
    conformal("predict in -t t.json -o out/ --rejects bad.csv --strict", 3, "2 bad rows")


def test_a_full_disk_keeps_the_old_folder(conformal, earlier, monkeypatch, workers):
    write_bytes = Output.write

    def full(output, data):
        write_bytes(Output(output.name, open("/dev/full", "wb", 0)) if "2" in output.name else output, data)  # noqa: SIM115

    monkeypatch.setattr(Output, "write", full)
    conformal("predict in -t t.json -o out/", 1, ["out/2.csv", os.strerror(errno.ENOSPC)])


@pytest.mark.parametrize("workers", ["processes"], indirect=True)
def test_a_worker_that_is_killed_fails_the_run(conformal, earlier, monkeypatch, workers):
    read, parent = ChunkPredictor.read, os.getpid()

    def dying(predictor, chunk):
        if chunk.part == 1 and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return read(predictor, chunk)

    monkeypatch.setattr(ChunkPredictor, "read", dying)
    conformal("predict in -t t.json -o out/ --threads 2", 1, "was killed")


def test_a_failure_between_the_two_renames_puts_the_old_folder_back(conformal, earlier, monkeypatch):
    rename = os.rename

    def interrupted(source, target):
        if source.endswith(".new.partial"):
            raise SystemExit(143)
        rename(source, target)

    monkeypatch.setattr(os, "rename", interrupted)
    conformal("predict in -t t.json -o out/", 143)


@pytest.mark.parametrize("renames", [1, 2, 3])
def test_a_signal_waits_until_every_output_is_published(conformal, monkeypatch, renames):
    conformal(f"calibrate {save(FRAME, 'cal.csv')} -o t.json")
    conformal("predict cal.csv -t t.json -o out/ --review seen/")
    in_parts(FRAME)
    rename = os.rename
    done = []

    def signalled(source, target):
        rename(source, target)
        done.append(source)
        if len(done) == renames:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(os, "rename", signalled)
    handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        conformal("predict in -t t.json -o out/ --review seen/", 143)
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert (parts_in("out"), parts_in("seen"), leftovers()) == ({"0.csv", "1.csv", "2.csv"},) * 2 + ([],)


@pytest.mark.parametrize("name", ["in/3.csv", "in/3.jsonl", "in/3.csv.gz"])
def test_a_part_of_no_bytes_keeps_the_old_folder(conformal, earlier, name):
    write(name, gzip.compress(b"") if name.endswith(".gz") else b"")
    conformal("predict in -t t.json -o out/", 3, f"{name} is empty")


def test_sparks_mark_of_success_vouches_for_a_part_of_no_bytes(conformal):
    conformal(f"calibrate {save(FRAME, 'in/day=1/a.csv')} -o t.json")
    write("in/day=2/b.csv", ""), write("_SUCCESS", "")
    conformal("predict in -t t.json -o out/", 3, "b.csv is empty")
    write("in/_SUCCESS", "")
    conformal("predict in -t t.json -o out/")
    assert parts_in("out") == {"day=1/a.csv", "day=2/b.csv"}


def test_too_many_rejects_keep_the_old_folder(conformal, earlier, workers):
    in_parts(FRAME.assign(p_cat=FRAME.p_cat.mask(FRAME.id >= 149)))
    conformal("predict in -t t.json -o out/ --rejects bad.csv", 3, "151 of 300 rows")
    assert pd.read_csv("bad.csv").id.tolist() == list(range(149, 300))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_stopped_keeps_the_old_folder_and_others_out(conformal, earlier, number):
    os.mkfifo("slow")
    run = subprocess.Popen([*COMMAND, "predict", "in", "slow", "-t", "t.json", "-o", "out/"])
    with open("slow", "w"):
        conformal("predict cal.csv -t t.json -o out/", 1, "another run")
        run.send_signal(number)
        assert run.wait(30) == (143 if number == signal.SIGTERM else -number)
    if number == signal.SIGKILL:
        conformal("predict cal.csv -t t.json -o out/")


def test_the_next_run_restores_a_folder_that_a_killed_one_had_moved_aside(conformal, earlier):
    os.rename("out", ".out.old.partial")
    conformal("predict missing.csv -t t.json -o out/", 1)


@pytest.mark.parametrize("other", ["notes.txt", ".hidden", "day=1/0.csv", "0.csv"])
def test_other_files_are_never_deleted(conformal, monkeypatch, other):
    in_parts(FRAME)
    conformal("calibrate in -o t.json")
    os.mkdir("out", 0o750)
    conformal("predict in -t t.json -o out/")
    assert Path("out").stat().st_mode & 0o777 == 0o750
    shutil.copytree("out", "copy")
    write(f"out/{other}", "mine")
    conformal("predict in -t t.json -o out/", 2, other)

    prepare = FolderOutput.prepare
    monkeypatch.setattr(FolderOutput, "prepare", lambda folder: (write(f"copy/{other}", "mine"), prepare(folder)))
    conformal("predict in -t t.json -o copy/", 2, other)
    assert tree("copy") == tree("out")
    assert tree("out")[other] == b"mine"


def test_columns_may_be_paths_into_nested_values(conformal):
    rows = pd.DataFrame({"out": [{"pred": place + 0.5} for place in range(40)], "y": range(40)})
    save(rows[:20], "nested/a.parquet")
    save(rows[20:], "nested/b.parquet")
    conformal("calibrate nested --pred out.pred -o t.json")
    conformal("predict nested -t t.json -o done/")
    assert pd.read_parquet("done").interval_upper.tolist() == list(range(1, 41))


def test_a_folder_inside_the_input_is_refused(conformal):
    save(pd.DataFrame({"pred": np.arange(20) + 0.5, "y": range(20)}), "given/a.csv")
    conformal("calibrate given -o t.json")
    conformal("predict given -t t.json -o given/out/", 2, "would be read with it")
    conformal("predict given -t t.json -o given/_out/")
    conformal("predict given -t t.json -o given/_out/")
