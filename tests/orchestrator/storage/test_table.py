import struct
import subprocess
import sys
import time

import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ghostgraft import InputError
from ghostgraft.orchestrator.storage import table as table_module
from ghostgraft.orchestrator.storage.records import RoundRecord, TrialRecord
from ghostgraft.orchestrator.storage.table import Table
from ghostgraft.workers.jobs import JobResult

WRITER_SCRIPT = """
import itertools, pathlib, sys
from ghostgraft.orchestrator.storage.records import RoundRecord
from ghostgraft.orchestrator.storage.table import Table
table = Table(pathlib.Path(sys.argv[1]), RoundRecord)
for number in itertools.count(len(table.rows)):
    table.append(RoundRecord(round=number, plan="x" * (number % 50)))
    print(number, flush=True)
"""

ROWS = st.builds(
    RoundRecord,
    round=st.integers(0, 2**62),
    plan=st.none() | st.text(),
    score=st.none() | st.floats(allow_nan=False),
)


@settings(max_examples=30)
@given(st.lists(st.lists(ROWS, max_size=5), max_size=4))
def test_rows_are_read_in_order_after_any_number_of_reopenings(tmp_path_factory, append_batches):
    directory = tmp_path_factory.mktemp("table")
    written_rows = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table_module, "_ROWS_PER_FILE", 3)
        for rows in append_batches:
            table = Table(directory, RoundRecord)
            table.initialize_files()
            for row in rows:
                table.append(row)
            written_rows += rows
            assert Table(directory, RoundRecord).rows == table.rows == written_rows
            assert pandas.read_parquet(directory)["round"].tolist() == [row.round for row in written_rows]


def test_an_empty_table_has_its_columns(tmp_path):
    Table(tmp_path, TrialRecord).initialize_files()
    columns = list(pandas.read_parquet(tmp_path).columns)
    assert columns[:3] == ["name", "plan", "status"]
    assert {"trial_id", "round", "rung", "map50", "map50_95", "params", "score"} <= set(columns)


def test_readers_see_each_row_once_while_it_is_written_and_after_a_kill(tmp_path):
    Table(tmp_path, RoundRecord).initialize_files()
    for read_seconds in (0.2, 0.45, 0.7):
        with subprocess.Popen(
            [sys.executable, "-c", WRITER_SCRIPT, tmp_path], stdout=subprocess.PIPE, text=True
        ) as writer:
            try:
                confirmed_lines = [writer.stdout.readline()]
                deadline = time.monotonic() + read_seconds
                while time.monotonic() < deadline:
                    table_rounds = [row.round for row in Table(tmp_path, RoundRecord).rows]
                    for rounds in (table_rounds, pandas.read_parquet(tmp_path)["round"].tolist()):
                        assert rounds == list(range(len(rounds)))
            finally:
                writer.kill()
            confirmed_lines += writer.stdout.readlines()
        stored_rounds = pandas.read_parquet(tmp_path)["round"].tolist()
        assert stored_rounds == list(range(len(stored_rounds)))
        assert int(confirmed_lines[-1]) in stored_rounds


@pytest.mark.parametrize("damage_file", [lambda file: file.write_bytes(b"PAR1"), lambda file: file.unlink()])
def test_damage_is_reported_and_never_overwritten(tmp_path, monkeypatch, damage_file):
    monkeypatch.setattr(table_module, "_ROWS_PER_FILE", 2)
    table = Table(tmp_path, RoundRecord)
    for number in range(3):
        table.append(RoundRecord(round=number))
    damage_file(tmp_path / "part-000000.parquet")
    with pytest.raises(InputError, match="damaged"):
        Table(tmp_path, RoundRecord)


def test_a_flipped_bit_in_a_value_is_detected(tmp_path):
    Table(tmp_path, RoundRecord).append(RoundRecord(round=1, score=0.572))
    [file] = tmp_path.glob("*.parquet")
    file.write_bytes(file.read_bytes().replace(struct.pack("d", 0.572), struct.pack("d", 0.51)))
    with pytest.raises(InputError, match="CRC"):
        Table(tmp_path, RoundRecord)


def test_a_row_has_a_column_for_each_field_of_a_job_result():
    assert JobResult.model_fields.keys() <= TrialRecord.model_fields.keys()
