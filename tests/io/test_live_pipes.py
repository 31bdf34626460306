import os
import subprocess
import threading
from contextlib import contextmanager

import pytest
from support import COMMAND, calibrate, errors

from conformal_cli.io.files import FileSource
from conformal_cli.io.formats import incoming
from conformal_cli.io.formats.pieces import Request
from conformal_cli.options import ReadOptions


@pytest.mark.parametrize(
    ("header", "row"),
    [("id,pred\n", "{0},{0}.5\n"), ("id\tpred\n", "{0}\t{0}.5\n"), ("", '{{"id":{0},"pred":{0}.5}}\n')],
)
def test_each_row_is_answered_before_the_next_is_written(header, row):
    calibrate(errors([1] * 30), output="t.json")
    line = [*COMMAND, "predict", "-t", "t.json"]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        # Only so that a failure ends.
        watchdog = threading.Timer(60, process.kill)
        watchdog.start()
        try:
            process.stdin.write(header)
            for number in range(1, 6):
                process.stdin.write(row.format(number))
                process.stdin.flush()
                if number == 1:
                    assert process.stdout.readline() == "id,pred,interval_lower,interval_upper\n"
                assert process.stdout.readline() == f"{number},{number}.5,{number - 1}.5,{number + 1}.5\n"
        finally:
            watchdog.cancel()
    assert process.returncode == 0


@contextmanager
def paused(first, rest, **reading):
    """The pieces of a pipe whose `rest` is written only once reading has caught up with the `first` lines."""
    read_end, write_end = os.pipe()
    os.write(write_end, first.encode())
    source = FileSource([f"/dev/fd/{read_end}"], ReadOptions(**reading), streaming=True)
    pieces = source.pieces(Request())
    early = list(iter(pieces.__next__, None))
    os.write(write_end, rest.encode())
    os.close(write_end)
    try:
        yield [piece.decode() for piece in [*early, *pieces] if piece]
    finally:
        source.close()
        os.close(read_end)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(incoming, "_GATHERING_SECONDS", 0)


@pytest.mark.parametrize(
    ("first", "rest", "says"),
    [
        ("pred,\n1.5,\n", "2.5,x\n", "has 2 fields"),
        ('{"pred":1.5,"n":1}\n', '{"pred":1.5,"n":2.5}\n', "under 'n'"),
        ('{"pred":1.5}\n', '{"pred":1.5,"note":"x"}\n', "the key 'note'"),
    ],
)
def test_a_later_line_that_does_not_fit_the_first_is_a_bad_row(impatient, first, rest, says):
    with paused(first, rest) as decoded:
        assert says in decoded[-1].broken[0].reason


@pytest.mark.parametrize(
    ("first", "rest", "reading"),
    [
        ("id;pred\n1;2\n", "2;2,5\n", {"decimal": ","}),
        ("cat,dog\n", "cat,dog\n", {"header": False}),
        ("id,pred\n1,2\n", "2,2.5\n", {}),
        ('{"pred":1.5,"n":1}\n', '{"pred":1.5,"n":2.0,"note":null}\n', {}),
        ('{"pred":1,"note":null}\n{"pr', 'ed":1.5,"note":"x"}\n', {}),
    ],
)
def test_later_lines_that_agree_are_read(impatient, first, rest, reading):
    with paused(first, rest, **reading) as decoded:
        assert [(piece.batch.num_rows, len(piece.broken)) for piece in decoded] == [(1, 0), (1, 0)]


def test_totals_after_a_pause_are_no_row(impatient):
    with paused("id,pred\n" + "a,2.5\nb,1\n" * 10, "Total,35\n") as decoded:
        assert "totals" in decoded[-1].broken[0].reason
