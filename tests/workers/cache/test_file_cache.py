import errno
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ghostgraft
from ghostgraft.workers.cache.file_cache import ensure_entry, read_entry, write_entry
from ghostgraft.workers.cache.paths import get_cache_directory

CLAIM_SCRIPT = """
import sys
from ghostgraft.workers.cache.file_cache import ensure_entry
for name in sys.argv[1:]:
    ensure_entry(f"data/{name}.x", 400, lambda path: path.write_bytes(bytes(400)))
print(flush=True)
sys.stdin.read()
"""
EDIT_SCRIPT = """
import os, sys
from ghostgraft.workers.cache.file_cache import make_versioned_name
print(make_versioned_name("key"))
for path in sys.argv[1:]:
    os.utime(path, (0, 0))
    print(make_versioned_name("key"))
"""


@pytest.fixture(autouse=True)
def _use_small_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GHOSTGRAFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("GHOSTGRAFT_CACHE_GB", "0.000001")


def add_entry(name):
    """Add an entry of 100 bytes, and return the concatenated names of all entries."""
    ensure_entry(f"data/{name}.x", 100, lambda path: path.write_bytes(bytes(100)))
    return "".join(sorted(path.stem for path in get_cache_directory().glob("data/*.*")))


def test_only_unclaimed_entries_are_evicted_least_recently_used_first():
    command = [sys.executable, "-c", CLAIM_SCRIPT, *"abc"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        for age, name in enumerate("acb"):
            os.utime(get_cache_directory() / f"data/{name}.x", (0, 9 - age))
        assert add_entry("d") == "abcd"
        process.kill()
    assert add_entry("e") == "acde"


def test_one_caller_builds_while_the_others_wait():
    build_paths = []

    def build_slowly(path):
        build_paths.append(path)
        path.write_bytes(b"half")
        time.sleep(0.1)
        path.write_bytes(b"whole")

    with ThreadPoolExecutor(4) as pool:
        contents = list(pool.map(lambda _: ensure_entry("data/a.x", 5, build_slowly).read_bytes(), range(4)))
    assert contents == [b"whole"] * 4
    assert len(build_paths) == 1


def test_full_disk_is_explained_and_leaves_no_entry():
    def build_until_full(path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match=r"is full\. Free some space, or set GHOSTGRAFT_CACHE"):
        ensure_entry("data/a.x", 5, build_until_full)
    assert add_entry("b") == "b"


def test_json_entries_tolerate_an_unwritable_cache():
    get_cache_directory().write_text("a file, not a directory")
    write_entry("data/a.json", [1])
    assert read_entry("data/a.json") is None
    with pytest.raises(OSError, match="cannot be written"):
        add_entry("a")


def test_versioned_name_changes_with_each_reader_module(tmp_path):
    package = tmp_path / "ghostgraft"
    ignored_names = shutil.ignore_patterns("__pycache__", "dashboard", "orchestrator", "search_spaces")
    shutil.copytree(Path(ghostgraft.__file__).parent, package, ignore=ignored_names)
    modules = ["text.py", "yaml_io.py", "workers/data/reader.py", "workers/data/formats/coco.py"]
    command = [sys.executable, "-c", EDIT_SCRIPT, *(package / module for module in modules)]
    original_name, after_unrelated_edit, *later_names = subprocess.check_output(command, cwd=tmp_path).split()
    assert after_unrelated_edit == original_name
    assert len({original_name, *later_names}) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="the default directory differs between systems")
def test_cache_directory_follows_ghostgraft_cache_then_xdg_then_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert get_cache_directory() == tmp_path / "cache"
    monkeypatch.delenv("GHOSTGRAFT_CACHE")
    assert get_cache_directory() == tmp_path / "xdg" / "ghostgraft"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert get_cache_directory() == tmp_path / "home" / ".cache" / "ghostgraft"
