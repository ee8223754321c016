from itertools import combinations

import numpy as np
import pytest

from ghostgraft.workers.data import read_dataset, write_rings


@pytest.mark.parametrize("size", [64, 128])
def test_rings_are_a_clean_data_set(tmp_path, size):
    dataset = read_dataset(write_rings(tmp_path, train=100, val=20, test=21, size=size, seed=0))
    assert (dataset.classes, dataset.notes[:-1]) == (("crack", "chip", "impurity", "wear"), ())
    assert (len(dataset.train), len(dataset.val), len(dataset.test)) == (100, 20, 21)
    assert {(sample.width, sample.height) for sample in dataset.train} == {(size, size)}
    assert {len(sample.boxes) for sample in dataset.train} == {1, 2, 3}
    for sample in dataset.train:
        sides = sample.boxes[:, 2:] - sample.boxes[:, :2]
        assert 0.09 < sides.min() <= sides.max() < 0.3
        for a, b in combinations(sample.boxes, 2):
            assert (np.minimum(a[2:], b[2:]) <= np.maximum(a[:2], b[:2])).any()


def test_seed_alone_determines_the_content(tmp_path):
    def write_and_fingerprint(directory, seed, train=4):
        return read_dataset(
            write_rings(tmp_path / directory, train=train, val=2, test=2, size=64, seed=seed)
        ).fingerprint

    write_and_fingerprint("used", 5, train=9)
    assert write_and_fingerprint("new", 0) == write_and_fingerprint("used", 0) != write_and_fingerprint("other", 1)
