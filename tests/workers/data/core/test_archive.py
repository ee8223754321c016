import shutil
import stat
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import pytest

from ghostgraft import InputError
from ghostgraft.workers.cache.paths import get_cache_directory
from ghostgraft.workers.data import read_dataset
from ghostgraft.workers.data.core import archive

FILES = {f"set/ü/{n}.png": n for n in range(4)} | {f"set/ü/{n}.txt": "0 .5 .5 .2 .2" for n in range(4)}
CONFIG = {"set/data.yaml": "names: [a]\ntrain: ü"}


def write_zip(root, extra=()):
    with ZipFile(root / "set.zip", "w", ZIP_DEFLATED) as file:
        for path in (root / "set").rglob("*"):
            file.write(path, path.relative_to(root))
        for name, content in extra:
            file.writestr(name, content)
    return root / "set.zip"


def test_zip_reads_like_its_directory_and_is_unpacked_once(write_files):
    root = write_files(FILES | CONFIG)
    path = write_zip(root, [("__MACOSX/set/._data.yaml", b"\0")])
    unzipped = read_dataset(root / "set")
    dataset = read_dataset(path, allowed_directories=[root])
    assert dataset.fingerprint == unzipped.fingerprint
    assert dataset.val[0].path.is_relative_to(get_cache_directory())
    assert read_dataset(shutil.copy(path, root / "copy.ZIP")).val[0].path == dataset.val[0].path


def test_paths_in_a_zip_stay_in_it(write_files, tmp_path):
    outside = {name.replace("set/ü", "other"): content for name, content in FILES.items()}
    root = write_files(outside | {"set/data.yaml": f"names: [a]\ntrain: {tmp_path / 'other'}"})
    with pytest.raises(InputError, match=r"set\.zip: set/data\.yaml, line 2: 'train' names .* does not exist"):
        read_dataset(write_zip(root))


def make_link_entry():
    info = ZipInfo("set/link")
    info.external_attr = (stat.S_IFLNK | 0o777) << 16
    return info


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../up.txt", "unpacked outside"),
        ("set\\..\\..\\up.txt", "unpacked outside"),
        ("C:/up.txt", "unpacked outside"),
        ("deep/" * 99 + "a", "directories deep"),
        ("long" * 99, "cannot be unpacked"),
        (make_link_entry(), "is a link"),
        ("set\\data.yaml", "the same name"),
        ("set/data.yaml/under", "the same name"),
    ],
)
def test_unsafe_entries_are_rejected(write_files, name, message):
    with pytest.raises(InputError, match=message):
        read_dataset(write_zip(write_files(FILES | CONFIG), [(name, "text")]))
    assert not list(get_cache_directory().glob("data/*.draft"))


def test_zip_bomb_is_rejected(write_files, monkeypatch):
    monkeypatch.setattr(archive, "_ALWAYS_ALLOWED_BYTES", 2**20)
    with pytest.raises(InputError, match="over 100 times its size"):
        read_dataset(write_zip(write_files(FILES | CONFIG), [("zeros", bytes(2**21))]))


def test_corrupt_zip_is_rejected(write_files):
    path = write_zip(write_files(FILES | CONFIG), [(ZipInfo("notes"), "as written")])
    path.write_bytes(path.read_bytes().replace(b"as written", b"as damaged"))
    with pytest.raises(InputError, match="not a readable zip: Bad CRC"):
        read_dataset(path)
