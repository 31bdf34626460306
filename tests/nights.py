"""A job's folders, filled a night at a time."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from support import calibrate, read_json, regressed, save, write

from conformal_cli import run

START = pd.Timestamp("2024-01-01")


def day(night):
    return (START + pd.Timedelta(days=night)).strftime("%Y-%m-%d")


def job(text="", name="job.toml", **keys):
    """`text` follows the top-level keys. A key that is None is left out."""
    keys = {"threshold": "t.json", "scores": "scores/", "truth": "labels/", "output": "out/", "time": "ts"} | keys
    Path(name).parent.joinpath("scores").mkdir(parents=True, exist_ok=True)
    lines = [f"{key} = {json.dumps(value)}\n" for key, value in keys.items() if value is not None]
    return write(name, "".join(lines) + text)


def threshold(name="t.json", model=None, noise=1.0, seed=1000, **options):
    rows = regressed(400, seed, noise)[["id", "y", "pred"]]
    made = calibrate(rows.assign(model_version=model) if model else rows, **options)
    write(name, made.to_json())
    return made


def dated(rows, night):
    return rows.assign(ts=pd.Timestamp(day(night)) + pd.to_timedelta(np.arange(len(rows)) % 24, "h"))


def rows_of(night, count=30, noise=1.0):
    return dated(regressed(count, night, noise, first_id=1000 * (night + 1))[["id", "y", "pred", "site"]], night)


def deliver(night, rows=None, labels=("id", "y"), extension="csv"):
    rows = rows_of(night) if rows is None else rows
    save(rows.drop(columns=rows.columns.intersection(["y", "label"])), f"scores/{day(night)}.{extension}")
    if labels:
        save(rows[list(labels)], f"labels/{day(night)}.{extension}")
    return rows


def morning_after(night, name="job.toml"):
    return run(name, now=f"{day(night + 1)}T02:30")


def predictions(name):
    return pd.read_parquet(f"out/predictions/{name if isinstance(name, str) else day(name)}.parquet")


def level():
    return read_json("out/report.json")["levels"][0]


def published():
    """Each file's bytes, and what tells whether it was written again."""
    files = [path for path in Path("out").rglob("*") if path.is_file() and ".history" not in path.parts]
    return {str(path): (path.read_bytes(), path.stat().st_mtime_ns) for path in files}
