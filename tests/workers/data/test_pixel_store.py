import pickle
import shutil
from dataclasses import replace

import cv2
import numpy as np
import psutil
import pytest
from PIL import Image

from ghostgraft import InputError
from ghostgraft.workers.cache.paths import get_cache_directory
from ghostgraft.workers.data import Dataset, Sample, read_dataset, read_pixels, write_rings
from ghostgraft.workers.data.pixel_store import PADDING, PixelFile, load_splits


@pytest.fixture(autouse=True)
def _use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GHOSTGRAFT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def dataset(tmp_path):
    return read_dataset(write_rings(tmp_path / "rings", train=6, val=2, test=2, size=64, seed=0))


def make_dataset(path, count=1):
    samples = (
        Sample(path, 400, 200, np.array([[0.25, 0, 1, 0.5]], np.float32), np.array([0]), "" if count == 1 else "a"),
    )
    return Dataset(("a",), samples * count, samples, samples, (), "")


def test_images_are_centred_on_the_smallest_canvas(tmp_path):
    Image.new("RGB", (400, 200), (255, 0, 0)).save(tmp_path / "a.png")
    images = load_splits(make_dataset(tmp_path / "a.png"), 160, 32).val
    assert images.pixels.shape == (1, 96, 160, 3)
    assert images.pixels[0][[7, 8, 87, 88], 0, 0].tolist() == [PADDING, 255, 255, PADDING]
    assert images.boxes[0].tolist() == [[40, 8, 160, 48]]


def test_images_are_scaled_down_to_fit_a_given_input_shape(tmp_path):
    Image.new("RGB", (400, 200), (255, 0, 0)).save(tmp_path / "a.png")
    images = load_splits(make_dataset(tmp_path / "a.png"), 160, 32, input_shape=(64, 160)).val
    assert images.pixels.shape == (1, 64, 160, 3)
    assert images.pixels[0][0, [15, 16, 143, 144], 0].tolist() == [PADDING, 255, 255, PADDING]
    assert images.boxes[0].tolist() == [[48, 0, 144, 32]]


@pytest.mark.parametrize("index", [3, -1, slice(None), slice(4, 99), [], [5, 0, 0], np.array([[1, 2], [4, 3]])])
def test_the_file_is_indexed_like_an_array(dataset, index):
    expected = np.stack([read_pixels(sample.path, (32, 32)) for sample in dataset.train])
    np.testing.assert_array_equal(load_splits(dataset, 32, 8).train.pixels[index], expected[index], strict=True)


def test_a_selection_reads_its_own_images_after_pickling(dataset):
    images = load_splits(dataset, 32, 8).train
    selection = pickle.loads(pickle.dumps(images.select(slice(1, None, 2)).select(slice(1, None))))
    np.testing.assert_array_equal(selection.pixels[:], images.pixels[[3, 5]], strict=True)
    np.testing.assert_array_equal(selection.boxes[1], images.boxes[5])


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_one_channel_pixels_match_opencv_greyscale_decoding(tmp_path, name):
    colours = np.random.default_rng(0).integers(40, 216, (10, 20, 3), np.uint8)
    Image.fromarray(colours).resize((400, 200)).save(tmp_path / name)
    pixels = load_splits(make_dataset(tmp_path / name), 160, 16, channels=1).val.pixels[0]
    expected = cv2.resize(cv2.imread(tmp_path / name, cv2.IMREAD_GRAYSCALE), (160, 80))
    assert pixels.shape == (80, 160, 1)
    np.testing.assert_allclose(pixels[..., 0].astype(int), expected, atol=1)


def test_cache_is_keyed_by_content(dataset, tmp_path):
    first = load_splits(dataset, 32, 8)
    assert set(first.files).isdisjoint(load_splits(dataset, 32, 8, channels=1).files)
    moved = read_dataset(shutil.move(tmp_path / "rings", tmp_path / "moved"))
    shutil.rmtree(tmp_path / "moved")  # so nothing can be decoded again
    assert load_splits(moved, 32, 8).files == first.files
    for other, imgsz in (
        (moved, 48),
        (replace(moved, val=(replace(moved.val[0], crop=(0, 0, 9, 9)), moved.val[1])), 32),
    ):
        with pytest.raises(InputError, match="cannot be read"):
            load_splits(other, imgsz, 8)


def test_image_that_changed_after_reading_is_not_cached(dataset):
    shutil.copy(dataset.val[0].path, dataset.train[0].path)
    with pytest.raises(InputError, match="has changed since the data set was read"):
        load_splits(dataset, 32, 8)
    assert not list(get_cache_directory().glob("data/*.pixels*"))


def test_pickled_splits_hold_no_pixels(dataset, tmp_path, monkeypatch):
    splits = load_splits(dataset, 64, 8)
    pixels = splits.test.pixels[:]
    pickled = pickle.dumps(splits)
    assert len(pickled) < pixels[0].size
    for name in splits.files:
        (tmp_path / "remote" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(get_cache_directory() / name, tmp_path / "remote" / name)
    monkeypatch.setenv("GHOSTGRAFT_CACHE", str(tmp_path / "remote"))
    assert np.array_equal(pickle.loads(pickled).test.pixels[:], pixels)


def test_reading_a_large_file_takes_no_memory():
    pixels = PixelFile("large", (400, 640, 640, 3))
    get_cache_directory().mkdir()
    with (get_cache_directory() / "large").open("wb") as file:
        file.truncate(np.prod(pixels.shape))
    before = psutil.Process().memory_info().rss
    assert not any(pixels[start : start + 8].any() for start in range(0, 400, 8))
    assert psutil.Process().memory_info().rss - before < np.prod(pixels.shape) / 5


def test_data_too_large_for_the_disk_is_rejected_before_decoding(tmp_path):
    with pytest.raises(InputError, match=r"needs [\d,.]+ GB .* smaller imgsz"):
        load_splits(make_dataset(tmp_path / "absent.png", 20_000), 2**16, 32)
