import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce a memory limit")
@pytest.mark.parametrize(
    "parsers",
    [["plan", "config", "space", "bundle", "upload_batch"], ["darknet", "ndjson", "cvat", "label_studio"]],
    ids=["submissions", "data sets"],
)
def test_mutated_input_is_accepted_or_rejected_within_the_limits(parsers):
    command = [sys.executable, Path(__file__).with_name("fuzzer.py"), *parsers]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    outcomes = json.loads(process.stdout)
    assert {name: set(counts) for name, counts in outcomes.items()} == {
        name: {"accepted", "rejected"} for name in parsers
    }
