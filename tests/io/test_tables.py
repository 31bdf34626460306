"""Delta and Iceberg tables, judged by what was written to them and by their libraries' own scans."""

import datetime as dt
import json
import os
import shutil
import struct
import sys
import uuid
import zlib
from pathlib import Path

import deltalake
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from lakes import LAKES, Delta, Iceberg
from pyiceberg import manifest as manifests
from pyiceberg.typedef import Record
from pyiceberg.types import DoubleType, LongType, StringType
from pyroaring import BitMap
from support import calibrate, errors, regressed, save, write

import conformal_cli

FRAME = regressed(120)[["id", "y", "pred", "site"]]
THRESHOLD = calibrate(errors(range(20)))
both = pytest.mark.parametrize("lake", LAKES.values(), ids=LAKES)


def rows(query="id >= 0"):
    return pa.Table.from_pandas(FRAME.query(query), preserve_index=False).replace_schema_metadata()


def read(name="t", **options):
    return conformal_cli.predict(name, THRESHOLD, **options).drop_columns(["interval_lower", "interval_upper"])


def by_id(table):
    return sorted(table.to_pylist(), key=lambda row: row["id"])


def refused(name, says):
    with pytest.raises(conformal_cli.DataError, match=says):
        read(name)


@both
def test_every_command_sees_only_the_current_rows(conformal, lake):
    table = lake(rows("id < 30"), "site")
    table.overwrite(rows("20 <= id < 90"))
    table.append(rows("id >= 90"))
    table.delete("id < 25 or id > 110")
    current = "25 <= id <= 110"
    assert by_id(read()) == by_id(rows(current))
    north, south = lake.partition("site=north"), lake.partition("site=south/")
    assert by_id(read(north)) == by_id(rows(f"{current} and site == 'north'"))
    assert by_id(read([north, south])) == by_id(rows(current))

    save(FRAME.query(current), "plain.parquet"), save(FRAME.drop(columns="y"), "scores.csv")
    conformal("calibrate t --by site -o t.json")
    assert (
        conformal("calibrate plain.parquet --by site").json["thresholds"]
        == json.loads(Path("t.json").read_text())["thresholds"]
    )
    assert conformal("report t -t t.json --json").overall["rows"] == 86
    assert conformal("report scores.csv --truth t -t t.json --json").overall["unlabelled"] == 120 - 86
    assert conformal("inspect t --json").json["format"] == lake.__name__
    for line in ("split t --calibration a.csv --test b.csv", "compare t --repeats 2", "drift t -t t.json"):
        conformal(line)
    conformal("predict t -t t.json -o out/")
    assert sorted(os.listdir("out")) == ["_conformal", "site=north", "site=south"]
    assert sorted(pd.read_parquet("out").id) == list(range(25, 111))
    assert conformal("adapt out -t t.json").json["thresholds"] != json.loads(Path("t.json").read_text())["thresholds"]


@both
def test_what_cannot_be_done_with_a_table_is_refused(conformal, lake, monkeypatch):
    lake(rows(), "site")
    conformal(f"calibrate {save(FRAME, 'cal.csv')} -o t.json")
    before = sorted(Path("t").rglob("*"))
    os.symlink(lake.partition("site=north"), "link")
    for output in ("-o t/out.csv", "-o t/", "-o t/new/", "-o link/a.parquet", "--rejects t/bad.csv"):
        conformal(f"predict cal.csv -t t.json {output}", 2, "lies in the table")
    assert sorted(Path("t").rglob("*")) == before
    os.remove("link")
    file = next(Path("t").rglob("*.parquet"))
    for name in (file, "'t/**/*.parquet'", "."):
        conformal(f"calibrate {name}", 3, [lake.__name__, "Name the table's folder"])
    conformal(f"calibrate {lake.partition('site=west')}", 3, "no rows")
    conformal(f"calibrate {lake.partition('day=1')}", 3, "not 'day'")
    conformal(f"calibrate t {lake.partition('site=north')}", 2, "named twice")
    conformal("calibrate t --from csv", 2, "Leave it out")
    conformal(f"calibrate {save(FRAME[['pred']], 'scores.csv')} --truth t --id none", 2, "no fixed order")
    file.unlink()
    conformal("calibrate t", 1, file.name)
    monkeypatch.setitem(sys.modules, {Delta: "deltalake", Iceberg: "pyiceberg"}[lake], None)
    conformal("calibrate t", 2, f"pip install '.[{lake.__name__.lower()}]'")


@both
def test_rows_come_oldest_first_and_old_ones_lack_a_new_column(lake):
    table = lake(rows("id < 2"))
    table.append(rows("2 <= id < 4"))
    table.append(rows("4 <= id < 6").append_column("note", [["a", "b"]]))
    assert read().select(["id", "note"]).to_pydict() == {"id": [0, 1, 2, 3, 4, 5], "note": [None] * 4 + ["a", "b"]}
    table.delete("id >= 0")
    refused("t", "no rows")


@both
def test_partitions_keep_their_types_and_awkward_values(lake):
    moment = dt.datetime(2026, 1, 1, 3, tzinfo=dt.UTC)
    columns = {"id": [0, 1, 2], "pred": [1.0] * 3, "name": ["a b/%+", "é:=", None], "day": [moment.date()] * 3}
    written = pa.table(columns | {"at": [moment] * 3, "n": [7, 8, 8]})
    lake(written, "name", "day", "at", "n")
    assert by_id(read()) == by_id(written)
    leaves = [str(file.parent) for file in Path("t").rglob("*.parquet")]
    assert sorted(read(leaf)["id"].to_pylist() for leaf in leaves) == [[0], [1], [2]]
    conformal_cli.predict("t", THRESHOLD, output="out/")
    again = conformal_cli.predict("out", THRESHOLD, keep="id,name,at,n")
    assert [(row["name"], row["at"], row["n"]) for row in by_id(again)] == [
        ("a b/%+", moment, "7"),
        ("é:=", moment, "8"),
        (None, moment, "8"),
    ]


def commit(*actions):
    version = deltalake.DeltaTable("t").version() + 1
    write(f"t/_delta_log/{version:020}.json", "\n".join(map(json.dumps, actions)))


def logged(kind):
    actions = map(json.loads, Path(f"t/_delta_log/{0:020}.json").read_text().splitlines())
    return next(action[kind] for action in actions if kind in action)


NESTED = {
    "pair": pa.array([{"a": 1, "b": 2}, None, {"a": 5, "b": 6}]),
    "pairs": pa.array([[{"a": 1, "b": 2}], None, []]),
    "named": pa.array([None, [("k", 1)], [("l", 2)]], pa.map_(pa.string(), pa.int64())),
}


@pytest.mark.parametrize("mode", ["name", "id"])
def test_delta_columns_are_found_by_their_mapping(mode, small_chunks):
    written = pa.table(rows("id < 3").to_pydict() | NESTED | {"day": [1, 1, 1]})
    table = Delta(written, "day", **{"delta.columnMapping.mode": mode})
    small_chunks(rows=2)
    # Its files lie in folders with random names.
    assert by_id(read("t/day=1")) == by_id(written)
    metadata = logged("metaData")
    swapped = {"y": "pred", "pred": "y", "a": "b", "b": "a"}

    def renamed(field):
        return field | {"name": swapped[field["name"]]} if field.get("name") in swapped else field

    schema = json.loads(metadata["schemaString"], object_hook=renamed)
    commit({"metaData": metadata | {"schemaString": json.dumps(schema)}})
    assert by_id(read()) == by_id(table.scan())
    first = by_id(read())[0]
    assert (first["pred"], first["pair"], first["pairs"]) == (FRAME.y[0], {"a": 2, "b": 1}, [{"a": 2, "b": 1}])


def deletion_vector(places):
    """The framing that Delta and Iceberg share. Neither library writes one."""
    bitmap = struct.pack("<IQI", 1681511377, 1, 0) + BitMap(places).serialize()
    return struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))


DELETED = [*range(10), 13, 14, 50]


def test_delta_deletion_vectors_are_applied(small_chunks):
    table = Delta(rows().append_column("k", [["a b%"] * 120]), "k", **{"delta.enableDeletionVectors": "true"})
    vector = deletion_vector(DELETED)
    place = Path(write("t/vector.bin", b"\1" + vector)).absolute().as_uri()
    descriptor = {"storageType": "p", "pathOrInlineDv": place, "offset": 1, "sizeInBytes": len(vector) - 8}
    added = logged("add")
    removal = {"path": added["path"], "dataChange": True, "deletionTimestamp": 1}
    commit({"remove": removal}, {"add": added | {"deletionVector": descriptor | {"cardinality": len(DELETED)}}})
    small_chunks(rows=7)
    assert read()["id"].to_pylist() == sorted({*range(120)} - {*DELETED})
    assert by_id(read()) == by_id(table.scan())
    assert by_id(read(shutil.copytree("t", "a b é#"))) == by_id(read())
    refused(shutil.copytree("t", "a%20b é#"), "Rename the folder")
    os.remove("t/vector.bin")
    with pytest.raises(conformal_cli.ConformalError):
        read()


def test_a_delta_log_is_followed_through_a_checkpoint_and_refused_past_what_is_known():
    table = Delta(rows())
    table.delete("id >= 5")
    deltalake.DeltaTable("t").create_checkpoint()
    os.remove(f"t/_delta_log/{0:020}.json")
    assert by_id(read()) == by_id(rows("id < 5"))
    features = {"readerFeatures": ["timeMachine"], "writerFeatures": ["timeMachine"]}
    commit({"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features})
    refused("t", "timeMachine")


def test_iceberg_columns_are_found_by_their_ids(small_chunks):
    narrow = {"n": pa.array([1, 2, 3], pa.int32()), "f": pa.array([0.5] * 3, pa.float32())}
    table = Iceberg(pa.table(rows("id < 3").to_pydict() | NESTED | narrow))
    for old, new in (("y", "was"), ("pred", "y"), ("was", "pred"), ("pair.a", "c"), ("pair.b", "a")):
        table.table.update_schema().rename_column(old, new).commit()
    table.table.update_schema().delete_column("site").update_column("n", LongType()).commit()
    with table.table.update_schema() as schema:
        schema.add_column("site", StringType()).add_column(("pair", "b"), LongType()).update_column("f", DoubleType())
    small_chunks(rows=2)
    first = by_id(read())[0]
    assert (first["pred"], first["site"], first["pair"]) == (FRAME.y[0], None, {"c": 1, "a": 2, "b": None})
    assert read().schema.field("n").type == pa.int64()
    assert by_id(read()) == by_id(table.scan())


def test_iceberg_files_without_ids_need_the_tables_name_mapping():
    table = Iceberg(rows("id < 3"))
    pq.write_table(rows("3 <= id < 6"), "outside.parquet")
    table.table.add_files([os.path.abspath("outside.parquet")])
    table.table.update_schema().rename_column("site", "place").commit()
    assert read()["place"].to_pylist() == list(FRAME.site[:6])
    table.table.transaction().remove_properties("schema.name-mapping.default").commit_transaction()
    refused("t", "no id")


def test_an_iceberg_partition_is_refused_while_older_files_may_hold_its_rows():
    table = Iceberg(rows("id < 60"))
    table.table.update_spec().add_identity("site").commit()
    table.append(rows("id >= 60"))
    assert by_id(read()) == by_id(rows())
    refused("t/data/site=north", "may lack")


def add_delete_file(table, name, content, file_format):
    """pyiceberg reads such files, but does not write them."""
    table = table.table
    snapshot = table.current_snapshot()
    file = manifests.DataFile.from_args(
        content=content,
        file_path=os.path.abspath(name),
        file_format=file_format,
        partition=Record(),
        record_count=1,
        file_size_in_bytes=os.path.getsize(name),
    )

    class DeleteManifest(manifests.ManifestWriterV2):
        def content(self):
            return manifests.ManifestContent.DELETES

    output = table.io.new_output(os.path.abspath("t/metadata/deletes.avro"))
    with DeleteManifest(table.spec(), table.schema(), output, snapshot.snapshot_id, "null") as writer:
        status = manifests.ManifestEntryStatus.ADDED
        writer.add_entry(
            manifests.ManifestEntry.from_args(status=status, snapshot_id=snapshot.snapshot_id, data_file=file)
        )
    listed = [*snapshot.manifests(table.io), writer.to_manifest_file()]
    output = table.io.new_output(snapshot.manifest_list)
    with manifests.write_manifest_list(2, output, snapshot.snapshot_id, None, snapshot.sequence_number, "null") as out:
        out.add_manifests(listed)


@pytest.mark.parametrize("form", ["PARQUET", "PUFFIN"])
def test_iceberg_position_deletes_are_applied(form, small_chunks):
    table = Iceberg(rows("id < 100"))
    (path,) = [task.file.file_path for task in table.table.scan().plan_files()]
    table.append(rows("id >= 100"))
    if form == "PARQUET":
        pq.write_table(pa.table({"file_path": [path] * len(DELETED), "pos": DELETED}), "deletes")
    else:
        vector = deletion_vector(DELETED)
        blob = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1, "offset": 4}
        blob |= {"length": len(vector), "properties": {"referenced-data-file": path}}
        footer = json.dumps({"blobs": [blob]}).encode()
        write("deletes", b"PFA1" + vector + b"PFA1" + footer + struct.pack("<II", len(footer), 0) + b"PFA1")
    add_delete_file(table, "deletes", manifests.DataFileContent.POSITION_DELETES, manifests.FileFormat[form])
    small_chunks(rows=7)
    assert read()["id"].to_pylist() == sorted({*range(120)} - {*DELETED})
    assert by_id(read()) == by_id(table.scan())


def test_iceberg_equality_deletes_are_refused():
    table = Iceberg(rows())
    pq.write_table(pa.table({"id": [1]}), "deletes")
    add_delete_file(table, "deletes", manifests.DataFileContent.EQUALITY_DELETES, manifests.FileFormat.PARQUET)
    refused("t", "equality deletes")


def test_an_iceberg_folder_is_read_only_where_its_current_version_is_plain():
    table = Iceberg(rows(), **{"write.metadata.previous-versions-max": "1"})
    earlier = table.metadata_file
    table.delete("id >= 10")
    current = table.metadata_file
    assert (len(read()), len(read(current, strict=True))) == (10, 10)
    assert len(read(earlier)) == 120

    number = Path(current).name[:5]
    failed_commit = shutil.copy(earlier, f"t/metadata/{number}-{uuid.UUID(int=0)}.metadata.json")
    refused("t", "same number")
    assert len(read(current)) == 10
    table.delete("id >= 5")
    assert len(read()) == 5
    os.remove(failed_commit)
    write("t/metadata/version-hint.text", Path(current).name)
    refused("t", "version-hint")
    os.remove("t/metadata/version-hint.text")

    table.catalog.drop_table("lake.t")
    anew = Iceberg(rows("id < 3"))
    refused("t", "different tables")
    assert len(read(anew.metadata_file)) == 3


def test_a_moved_iceberg_table_with_no_catalog_is_read_past_a_stale_hint():
    table = Iceberg(rows(), **{"format-version": "1"})
    table.delete("id >= 10")
    for number, file in enumerate(sorted(Path("t/metadata").glob("*.metadata.json")), 8):
        file.rename(f"t/metadata/v{number}.metadata.json")
    write("t/metadata/version-hint.text", "9")
    os.rename("t", "moved")
    assert len(read("moved")) == 10


@both
@pytest.mark.parametrize("kept", ["id < 5", "id >= 0"])
def test_a_file_that_is_not_the_one_in_the_log_is_refused(lake, kept):
    lake(rows())
    (file,) = Path("t").rglob("*.parquet")
    pq.write_table(pq.read_table(file)[: len(rows(kept))], file, compression="none")
    refused("t", f"{file.name} is not the file that")


def test_an_empty_delta_commit_is_refused_unless_a_checkpoint_stands_for_it():
    table = Delta(rows("id < 40"))
    table.append(rows("40 <= id < 80")), table.append(rows("id >= 80"))
    shutil.copytree("t", "saved")
    deltalake.DeltaTable("saved").create_checkpoint()
    write(f"t/_delta_log/{1:020}.json", ""), write(f"saved/_delta_log/{1:020}.json", "")
    refused("t", "01.json is empty")
    assert len(read("saved")) == 120


def test_an_iceberg_table_with_its_metadata_elsewhere_is_read_only_by_that(conformal):
    table = Iceberg(rows(), "site", **{"write.metadata.path": f"file://{os.getcwd()}/elsewhere"})
    table.delete("id < 25")
    for name in ("t", "t/data", "t/data/site=north", "t/**/*.parquet"):
        refused(name, "current [*].metadata.json")
    assert by_id(read(table.metadata_file)) == by_id(rows("id >= 25"))
    assert len(read("t", from_="parquet")) > 120
    os.mkdir("t/metadata"), shutil.copy(table.metadata_file, "t/metadata")
    refused("t", "later versions in file:.*/elsewhere")
