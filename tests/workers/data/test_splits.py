import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ghostgraft.errors import InputError
from ghostgraft.workers.data import Sample, read_dataset
from ghostgraft.workers.data.core.diagnostics import Diagnostics
from ghostgraft.workers.data.core.filesystem import DatasetFileSystem
from ghostgraft.workers.data.formats.context import ReadContext
from ghostgraft.workers.data.splits import complete_splits


def make_directory(name, indices, labelled=True):
    files = {f"{name}/{index}.png": index for index in indices}
    return files | {f"{name}/{index}.txt": f"{int(index % 5 == 0)} .5 .5 .2 .2" for index in indices if labelled}


def make_config(**splits):
    return {"data.yaml": "names: [common, rare]\n" + "".join(f"{key}: {value}\n" for key, value in splits.items())}


def list_indices(*splits):
    return sorted(int(sample.path.stem) for split in splits for sample in split)


@pytest.mark.parametrize(
    ("splits", "note"),
    [
        ({"val": "b"}, "With no test split, the validation split was halved: 5 to validate and 5 to test."),
        ({"val": "b", "test": ""}, "With no test split"),
        ({"test": "b"}, "With no validation split, the test split was halved"),
        (
            {"val": "a", "test": "b"},
            "validation split that are also in an earlier split, left out: 10 (first: a/0.png)",
        ),
        ({"val": "b", "test": "b"}, "test split that are also in an earlier split, left out: 10"),
        ({"val": "[b, copies]"}, "left out: 2 (first: copies/3.png)"),
        ({"val": "b", "test": "unlabelled"}, "Splits with no boxes, left out: 1 (test: 2 images)."),
    ],
)
def test_single_held_out_split_is_halved(write_files, splits, note):
    files = make_directory("a", range(10)) | make_directory("b", range(10, 20)) | make_directory("copies", [3, 4])
    dataset = read_dataset(
        write_files(files | make_directory("unlabelled", [30, 31], False) | make_config(train="a", **splits))
    )
    assert list_indices(dataset.train) == list(range(10))
    assert list_indices(dataset.val, dataset.test) == list(range(10, 20))
    for split in (dataset.val, dataset.test):
        assert Counter(int(sample.classes[0]) for sample in split) == {0: 4, 1: 1}
    assert note in " ".join(dataset.notes)


@pytest.mark.parametrize("splits", [{}, {"val": "a"}])
def test_both_held_out_splits_are_taken_from_train(write_files, splits):
    dataset = read_dataset(write_files(make_directory("a", range(100)) | make_config(train="a", **splits)))
    assert list_indices(dataset.train, dataset.val, dataset.test) == list(range(100))
    counts = [
        Counter(int(sample.classes[0]) for sample in split) for split in (dataset.train, dataset.val, dataset.test)
    ]
    assert counts == [{0: 56, 1: 14}, {0: 12, 1: 3}, {0: 12, 1: 3}]
    assert "already trained on this data set has seen them" in dataset.notes[-2]


def test_membership_lists_each_split(write_files):
    dataset = read_dataset(write_files(make_directory("a", range(10)) | make_config(train="a")))
    record = json.loads(dataset.dump_membership())
    assert list(record) == ["train", "val", "test"]
    assert record["val"] == {f"a/{sample.path.name}": sample.digest for sample in dataset.val}


def test_small_test_split_gets_a_note_on_the_interval_width(write_files):
    notes = read_dataset(write_files(make_directory("a", range(122)) | make_config(train="a"))).notes
    assert "so few test images (18), the confidence interval of the test mAP is about 7 times as wide" in notes[-1]
    assert "one missed box costs 5.6 points" in notes[-1]


def make_leaking_files():
    """Images 10 and 11 are copies of the photo that 0 was made from, and 12 is a photo of which 1 is a copy."""
    names = {0: "x_png.rf.aa", 1: "y_png.rf.bb", 10: "x_png.rf.cc", 11: "x_png.rf.dd_png.rf.ee", 12: "y"}
    files = make_config(train="a", val="b")
    for index in range(18):
        stem = f"{'ab'[index >= 10]}/{names.get(index, index)}"
        files |= {f"{stem}.png": index, f"{stem}.txt": "0 .5 .5 .2 .2"}
    return files


def test_roboflow_copies_in_the_users_splits_are_not_scored(write_files):
    dataset = read_dataset(write_files(make_leaking_files()))
    assert list_indices(dataset.val, dataset.test) == list(range(13, 18))
    assert "that are Roboflow copies of an earlier split's, left out: 3" in dataset.notes[0]


# Each fingerprint is what release 0.1.0 gave for these files, and the counts are its splits.
@pytest.mark.parametrize(
    ("files", "fingerprint", "counts"),
    [
        (
            make_directory("a", range(20)) | make_config(train="a"),
            "9702af5d400d60469b5cb218664899581c25a21c9d58fe2bf4591f46d3b5bab2",
            [14, 3, 3],
        ),
        (make_leaking_files(), "4517b699ebf901410f50ec8d4e8768267a4d8db7d4d2b4a4a089273d133ca108", [10, 4, 4]),
        (
            make_directory("a", range(20)) | make_directory("valid", range(20, 24)) | make_config(train="a", val="val"),
            "9702af5d400d60469b5cb218664899581c25a21c9d58fe2bf4591f46d3b5bab2",
            [14, 3, 3],
        ),
        (
            make_directory("train1", range(16)) | make_directory("val1", range(16, 20)) | {"classes.txt": "x\ny"},
            "82895236083d0ffc4e7e79a0e81b3d9d421a58df50058f3fbe87c7d1246eb923",
            [14, 3, 3],
        ),
    ],
)
def test_run_of_release_0_1_0_resumes_on_its_splits(write_files, files, fingerprint, counts):
    # Unlike a PNG's, these bytes do not depend on the version of zlib.
    root = write_files(
        {name: b"P5 1 1 255 %c" % content if isinstance(content, int) else content for name, content in files.items()}
    )
    dataset = read_dataset(root, fingerprint=fingerprint)
    assert (dataset.fingerprint, list(map(len, dataset.splits.values()))) == (fingerprint, counts)
    assert read_dataset(root, fingerprint="0" * 64).fingerprint == read_dataset(root).fingerprint


def test_too_few_images_to_split_are_rejected(write_files):
    with pytest.raises(InputError, match=r"takes 3 different images with boxes in the training split, which has 2"):
        read_dataset(
            write_files(make_directory("a", [1, 2]) | make_directory("a", [3], False) | make_config(train="a"))
        )
    with pytest.raises(InputError, match=r"takes 2 different images with boxes in the validation split, which has 1"):
        read_dataset(write_files(make_directory("b", [4]) | make_config(train="a", val="b")))


def make_sample(digest, photo, classes, directory="here"):
    path = Path(directory, f"{photo}_jpg.rf.{digest}.jpg")
    boxes = np.zeros((len(classes), 4), np.float32)
    return Sample(path, 8, 8, boxes, np.array(classes, np.int64), str(digest), name=path.as_posix())


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20), st.lists(st.integers(0, 2), max_size=2)), max_size=30)
)
def test_generated_splits_are_complete_disjoint_and_deterministic(specs):
    specs = [*specs, (97, 97, [0]), (98, 98, [0]), (99, 99, [1])]

    def divide_samples(samples):
        context = ReadContext(Path(), DatasetFileSystem(), Diagnostics(Path()))
        splits, _ = complete_splits({"train": samples}, "abc", context)
        return list(splits.values())

    samples = [make_sample(*spec) for spec in specs]
    parts = divide_samples(samples)
    assert Counter(item for part in parts for item in part) == Counter(samples)
    assert all(any(len(item.boxes) for item in part) for part in parts)
    for key in (lambda item: item.digest, lambda item: item.path.name.split(".")[0]):
        assert sum(len(set(map(key, part))) for part in parts) == len(set(map(key, samples)))
    repeated_parts = divide_samples([make_sample(*spec, directory="elsewhere") for spec in reversed(specs)])
    assert [[item.digest for item in part] for part in repeated_parts] == [
        [item.digest for item in part] for part in parts
    ]
