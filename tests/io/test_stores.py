"""Object stores, as a local folder behind Arrow's interface. Nothing here opens a connection."""

import io
import os
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import fs
from support import regressed, save, write

from conformal_cli.errors import StorageError
from conformal_cli.io import locations

FRAME = regressed(3000)[["id", "y", "pred"]]
# The types that Arrow gives to the statuses of GCS, and S3's one.
FAULTS = [
    OSError("google::cloud::Status(UNAVAILABLE: connection reset)"),
    pa.ArrowInvalid("google::cloud::Status(OUT_OF_RANGE: connection reset)"),
    pa.ArrowCapacityError("google::cloud::Status(RESOURCE_EXHAUSTED: connection reset)"),
    pa.ArrowException("Unknown error: google::cloud::Status(UNKNOWN: connection reset)"),
    OSError("AWS Error NETWORK_CONNECTION during GetObject operation: connection reset"),
]


class Object(io.FileIO):
    def __init__(self, path, store):
        super().__init__(path)
        self.store = store

    def size(self):
        return os.fstat(self.fileno()).st_size

    def metadata(self):
        return {"generation": self.size()}

    def read(self, size=-1):
        self.store.on_read(self.tell())
        return super().read(size)


class Store:
    def __init__(self):
        self.local = fs.LocalFileSystem()
        self.listed = []
        self.on_read = self.on_question = lambda where: None

    def __getattr__(self, name):
        return getattr(self.local, name)

    def open_input_file(self, path):
        return Object(path, self)

    def get_file_info(self, what):
        if isinstance(what, str):
            self.on_question(what)
            return self.local.get_file_info(what)
        entries = self.local.get_file_info(what)
        self.listed += [entry.path for entry in entries]
        return entries


@pytest.fixture
def store(monkeypatch):
    store = Store()
    monkeypatch.setattr(locations, "_store", lambda *settings: store)
    return store


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: str(fault)[:34])
@pytest.mark.parametrize("name", ["a.parquet", "a.csv.gz", "a.csv"])
@pytest.mark.parametrize("good_reads", [0, 1, 2])
def test_a_network_fault_is_not_called_damage(conformal, store, fault, name, good_reads):
    save(FRAME, f"b/{name}")
    reads = []

    def fail(place):
        reads.append(place)
        if len(reads) > good_reads:
            raise fault

    store.on_read = fail
    conformal(f"calibrate gs://b/{name}", 1, [f"error: cannot read gs://b/{name}", "connection reset"])


@pytest.mark.parametrize("name", ["a.parquet", "a.csv.gz"])
def test_damage_in_a_store_is_still_damage(conformal, store, name):
    os.truncate(save(FRAME, f"b/{name}"), 20_000)
    conformal(f"calibrate gs://b/{name}", 3, "cut short")


def test_only_a_missing_right_excuses_not_looking_for_a_tables_log(conformal, store):
    save(FRAME, "b/t/day=1/a.parquet")

    def fail_on_log(path):
        if path.endswith("_delta_log"):
            raise fault

    store.on_question = fail_on_log
    fault = FAULTS[2]
    conformal("calibrate gs://b/t/day=1/a.parquet", 1, "connection reset")
    fault = OSError("AWS Error ACCESS_DENIED during HeadObject operation")
    conformal("calibrate gs://b/t/day=1/a.parquet")


def test_a_threshold_that_is_overwritten_while_it_is_read(store):
    write("b/t.json", "{}")
    store.on_read = lambda place: os.replace(write("next", "{ }"), "b/t.json")
    with pytest.raises(StorageError, match="changed while"):
        locations.read_whole("gs://b/t.json")


@pytest.mark.parametrize(
    ("pattern", "rows"), [("scores-*.csv", 200), ("day=*/a.csv", 200), ("day=*", 300), ("day=1/**/a.csv", 200)]
)
def test_a_pattern_lists_only_the_folders_that_it_can_match(conformal, store, pattern, rows):
    for name in ("scores-1", "scores-2", "other", "day=1/a", "day=1/deep/a", "day=2/a", "archive/scores-3"):
        save(FRAME[:100], f"b/{name}.csv")
    assert conformal(f"calibrate 'gs://b/{pattern}'").json["provenance"]["rows"] == rows
    assert "b/archive/scores-3.csv" not in store.listed


def test_gcs_outputs_appear_whole_or_not_at_all(conformal, store):
    os.mkdir("b")
    conformal(f"calibrate {save(FRAME, 'a.csv')} -o gs://b/t.json")
    before = Path("b/t.json").read_text()

    def fail(source, target):
        raise FAULTS[2]

    store.copy_file = fail
    conformal("calibrate a.csv --alpha 0.2 -o gs://b/t.json", 1, "cannot write")
    assert (os.listdir("b"), Path("b/t.json").read_text()) == (["t.json"], before)


@pytest.mark.parametrize(
    ("bucket", "environment", "region"),
    [
        ("found", {"AWS_REGION": "us-west-2"}, "eu-north-1"),
        ("found", {}, "eu-north-1"),
        ("unreachable", {"AWS_DEFAULT_REGION": "us-west-2"}, "us-west-2"),
        ("found", {"AWS_REGION": "cn-north-1"}, "cn-north-1"),
        ("found", {"AWS_REGION": "us-west-2", "AWS_ENDPOINT_URL": "http://127.0.0.1:9"}, "us-west-2"),
    ],
)
def test_a_bucket_is_reached_in_its_own_region(monkeypatch, bucket, environment, region):
    def resolve(bucket):
        if "unreachable" in bucket:
            raise OSError("no route")
        return "eu-north-1"

    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(fs, "resolve_s3_region", resolve)
    monkeypatch.setattr(locations, "_store", lambda scheme, endpoint, region, identity: region)
    assert locations.store_of(f"s3://{bucket}/a.csv")[0] == region
