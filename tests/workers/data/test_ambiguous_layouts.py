"""Data sets that could be misread silently."""

import io
import json
import re

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from ghostgraft import InputError
from ghostgraft.api.data import check_data
from ghostgraft.workers.data import read_dataset, read_pixels

SPLITS = ("train", "val", "test")
CONFIG = "train: images/train\nval: images/val\ntest: images/test\nnames: [chip, wear]\n"
ROW = "1 .5 .5 .5 .5\n"
YOLO = {"data.yaml": CONFIG} | {
    name: content
    for index, split in enumerate(SPLITS)
    for name, content in {f"images/{split}/{index}.png": index, f"labels/{split}/{index}.txt": ROW}.items()
}


def exclude_files(pattern):
    return {name: content for name, content in YOLO.items() if not re.match(pattern, name)}


def make_photo(index, orientation, left=3):
    """A black PNG with a white box. It is 40x20 before its EXIF rotation."""
    pixels = np.zeros((20, 40), np.uint8)
    pixels[2:8, left : left + 4] = 255
    pixels[-1, -1] = index  # makes the bytes unique
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", exif=exif)
    return file.getvalue()


def find_white_box(pixels):
    rows, columns = np.nonzero(np.atleast_3d(pixels)[..., 0] == 255)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def make_voc(box=(10, 5, 30, 15), size=(40, 20), extra=""):
    corners = "".join(
        f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    )
    return (
        f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>"
        f"<object><name>wear</name><bndbox>{corners}</bndbox>{extra}</object></annotation>"
    )


def make_coco(*boxes, **extra):
    images = [{"id": index, "file_name": f"{index}.png"} for index in range(len(boxes))]
    objects = [{"image_id": index, "category_id": 1, "bbox": box} | extra for index, box in enumerate(boxes)]
    return json.dumps({"images": images, "annotations": objects, "categories": [{"id": 1, "name": "wear"}]})


@pytest.mark.parametrize(
    ("boxes_upright", "size_upright", "scale"),
    [(False, False, 1), (False, False, 3), (False, False, 0), (True, False, 1), (True, True, 1), (True, True, 0)],
)
def test_ambiguous_exif_annotations_follow_the_majority(write_files, boxes_upright, size_upright, scale):
    """The first photo's box lies beyond the short side. A scale of 0 gives no size."""
    files = {}
    for index, orientation in enumerate([6, *range(1, 9)]):
        files[f"{index}.png"] = make_photo(index, orientation, left=30 if index == 0 else 3)
        raw = Image.open(io.BytesIO(files[f"{index}.png"]))
        upright = ImageOps.exif_transpose(raw)
        box = np.array(find_white_box(upright if boxes_upright else raw)) * (scale or 1)
        files[f"{index}.xml"] = make_voc(box, np.array((upright if size_upright else raw).size) * scale)
    for sample in read_dataset(write_files(files)).samples:
        box = (sample.boxes[0] * ([sample.width, sample.height] * 2)).round().tolist()
        assert box == find_white_box(read_pixels(sample.path)), sample.name


def test_transposed_size_without_exif_rotation_is_rejected(write_files):
    with pytest.raises(InputError, match="the size is 60x120, but the upright image is 40x20"):
        read_dataset(write_files({"0.png": 0, "0.xml": make_voc(size=(60, 120))}))


@pytest.mark.parametrize("key", ["XML:com.adobe.xmp", "Raw profile type exif"])
def test_orientation_in_a_png_text_chunk_is_ignored(write_files, key):
    info = PngImagePlugin.PngInfo()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    info.add_itxt(key, 'tiff:Orientation="6"' if "xmp" in key else f"\nexif\n32\n{exif.tobytes().hex()}\n")
    Image.new("RGB", (40, 20)).save(file := io.BytesIO(), "PNG", pnginfo=info)
    assert Image.open(file).getexif()[ExifTags.Base.Orientation] == 6
    (sample,) = read_dataset(write_files(YOLO | {"images/train/0.png": file.getvalue()})).train
    assert read_pixels(sample.path).shape[:2] == (sample.height, sample.width) == (20, 40)


@pytest.mark.parametrize("format_name", ["coco", "voc"])
def test_cvat_rotation_attribute_is_applied(write_files, format_name):
    attribute = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    labels = {
        "coco": {"all.json": make_coco(*[[15, 8, 10, 4]] * 3, attributes={"rotation": 270.0})},
        "voc": {f"{index}.xml": make_voc((15, 8, 25, 12), extra=attribute) for index in range(3)},
    }
    (sample,) = read_dataset(write_files({f"{index}.png": index for index in range(3)} | labels[format_name])).train
    assert sample.boxes[0] * [40, 20, 40, 20] == pytest.approx([18, 5, 22, 15])


REPEATED_NAMES = {"train/0.png": 0, "val/0.png": 1, "val/1.png": 2, "test/0.png": 3}  # train/1.png is missing


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            REPEATED_NAMES | dict.fromkeys(["train/0.xml", "train/1.xml", "val/0.xml", "test/0.xml"], make_voc()),
            "train/1.xml: no image of this name",
        ),
        (
            REPEATED_NAMES
            | {"train.json": make_coco([1, 1, 5, 5], [2, 2, 5, 5]), "val.json": make_coco([1, 1, 5, 5], [3, 3, 5, 5])},
            "train.json, line 1, image 1: there is no image 1.png",
        ),
        (YOLO | {"images/train/7.png": 7, "images/train/7.txt": ROW}, "images/train/7.txt: is not in a directory"),
        (
            YOLO | {"images/train/7.png": 7, "labels/train/new/7.txt": ROW},
            "labels/train/new/7.txt: is not in a directory",
        ),
        (YOLO | {"labels/val/more/7.txt": ROW}, "labels/val/more/7.txt: is not in a directory"),
        (YOLO | {"images/train/0.jpg": 7}, "0.txt: matches both images/train/0.jpg and images/train/0.png"),
        (exclude_files("images/val"), "labels/val: holds the labels of a split with no images"),
        (exclude_files("images/test|data") | {"classes.txt": "chip\nwear"}, "labels/test: holds the labels of a split"),
        (
            exclude_files("labels") | {"annotations/train.json": make_coco([1, 1, 5, 5])},
            "train.json: labels images/train/0.png",
        ),
        (
            YOLO | {"images/train/1.png": 7, "all.json": make_coco([1, 1, 5, 5], [2, 2, 5, 5])},
            "all.json: labels images/train/1.png, but the data set is YOLO",
        ),
        (
            YOLO | {"data.yaml": CONFIG.replace("[chip, wear]", "{0: a, 1: b,\n 1: c}")},
            "line 5: the key 1 is set twice",
        ),
    ],
)
def test_error_names_the_file_and_cause(write_files, files, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_dataset(write_files(files))


def rename_files(pattern, replacement, files=YOLO):
    return {re.sub(pattern, replacement, name): content for name, content in files.items()}


WITHOUT_YAML = rename_files("data.yaml", "classes.txt") | {"classes.txt": "chip\nwear"}
VOC = {
    name: make_voc() if "labels" in name else content
    for name, content in rename_files("txt", "xml").items()
    if name != "data.yaml"
}
EQUIVALENT = {
    "images a level deeper": rename_files(r"(\d.png)", r"day/\1"),
    "a copy of the labels": YOLO | {"labels/train/old/0.txt": "0 .1 .1 .1 .1", "images/val/1.txt": ROW},
    "an example in the README": YOLO | {"labels/train/README.txt": f"Rows are like\n{ROW}"},
    "decimal ids": YOLO | {"data.yaml": CONFIG.replace("[chip, wear]", "{0.0: chip, 1.0: wear}")},
    "a list of Windows paths": YOLO | {"data.yaml": CONFIG.replace(" images/val", '\n  - "D:\\new\\images\\val"')},
    "blank lines between classes": WITHOUT_YAML | {"classes.txt": "chip\r\n\r\nwear\r\n"},
    "XML with a BOM and CRLF": VOC | {"labels/val/1.xml": f'\ufeff<?xml version="1.0"?>\r\n{make_voc()}\r\n'},
    "XML in UTF-16": VOC | {"labels/val/1.xml": make_voc().encode("utf-16")},
    "lists of both files": rename_files("/.*/", "/", VOC)
    | {f"{split}.txt": f"./images/{index}.png ./labels/{index}.xml" for index, split in enumerate(SPLITS)},
}


@pytest.mark.parametrize("name", EQUIVALENT)
def test_equivalent_layouts_give_the_same_labels(write_files, name):
    dataset = read_dataset(write_files(EQUIVALENT[name]))
    assert not any("no validation" in note for note in dataset.notes)
    for index, (sample,) in enumerate(dataset.splits.values()):
        assert (sample.path.stem, dataset.classes[sample.classes[0]]) == (str(index), "wear")
        assert sample.boxes.tolist() == [[0.25, 0.25, 0.75, 0.75]]


def test_images_that_data_yaml_omits_are_reported(write_files):
    config = CONFIG.replace("images/val", "val.txt").replace("test: images/test\n", "")
    extra = {f"images/val/{index}.png": index for index in (7, 8)} | {"labels/val/7.txt": ROW}
    root = write_files(YOLO | extra | {"data.yaml": config, "val.txt": "images/val/1.png\nimages/val/7.png"})
    assert [problem.file for problem in check_data(root).problems] == ["images/val/8.png", "images/test"]


def test_leak_is_detected_through_a_removed_validation_image(write_files):
    copies = {"val/x_png.rf.aa": 0, "test/x_png.rf.bb": 9}  # the first is the training image
    files = {f"images/{stem}.png": content for stem, content in copies.items()} | {
        f"labels/{stem}.txt": ROW for stem in copies
    }
    assert [sample.name for sample in read_dataset(write_files(YOLO | files)).test] == ["images/test/2.png"]


@pytest.mark.parametrize("sheet", ["images/train/0.png", "images/val/sheet.jpg"])
def test_contact_sheet_is_not_written_into_an_image_directory(write_files, monkeypatch, sheet):
    root = write_files(YOLO)
    monkeypatch.chdir(root)
    before = {path: path.read_bytes() for path in root.rglob("*.*")}
    with pytest.raises(InputError, match="never written to"):
        check_data("data.yaml", sheet=sheet)
    assert {path: path.read_bytes() for path in root.rglob("*.*")} == before
    assert check_data("data.yaml", sheet="sheet.jpg").sheet.exists()


def test_copy_whose_path_key_names_the_original_is_rejected_except_on_resume(write_files, tmp_path):
    config = {"copy/data.yaml": f"path: {tmp_path}/original\n{CONFIG}"}
    root = write_files(rename_files("^", "original/") | rename_files("^", "copy/") | config)
    with pytest.raises(InputError, match="If this is a copy, make its paths relative"):
        read_dataset(root / "copy")
    original = read_dataset(root / "original")
    assert read_dataset(root / "copy", fingerprint=original.fingerprint).fingerprint == original.fingerprint


def test_absolute_path_key_is_accepted_beside_other_images_or_through_a_link(write_files, tmp_path):
    config = f"path: {tmp_path}/set\n{CONFIG}"
    root = write_files(
        rename_files("^", "set/") | {"set/data.yaml": config, "own/data.yaml": config, "own/images/train/x.png": 7}
    )
    (root / "link").symlink_to(root / "set")
    assert len({read_dataset(root / name / "data.yaml").fingerprint for name in ("set", "own", "link")}) == 1


def test_coco_boxes_of_a_dropped_class_leave_an_image_as_background(write_files):
    files = {"images/train/1.png": 7, "all.json": make_coco([1, 1, 5, 5], [2, 2, 5, 5])}
    assert len(read_dataset(write_files(YOLO | files | {"data.yaml": CONFIG.replace("chip, wear", "x, y")})).train) == 2


def test_resume_accepts_data_that_a_new_search_would_reject(write_files):
    root = write_files(exclude_files(".*/test/") | {"images/val/7.png": 7, "labels/val/7.txt": ROW})
    original = read_dataset(root)
    write_files({"labels/test/2.txt": ROW})
    assert read_dataset(root, fingerprint=original.fingerprint).fingerprint == original.fingerprint
    with pytest.raises(InputError, match="a split with no images"):
        read_dataset(root, fingerprint="of other data")
