"""COCO and LabelMe. Each variation must give the boxes of the clean set."""

import base64
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from ghostgraft import InputError
from ghostgraft.workers.data import read_dataset, read_pixels
from ghostgraft.workers.data.formats.json_stream import iterate_json_object

BOXES = [[0.25, 0.25, 0.5, 0.75], [0.0, 0.5, 0.5, 1.0]]
SPLITS = ("train", "valid", "test")
CATEGORIES = [{"id": 1, "name": "chip"}, {"id": 2, "name": "wear"}]
WEAR = {"id": 1, "image_id": 5, "category_id": 2, "bbox": [10, 5, 10, 10]}
CHIP = {"id": 2, "image_id": 5, "category_id": 1, "bbox": [0, 10, 20, 10]}
FAST_SETTINGS = settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])


def make_coco(
    file="{1}/_annotations.coco.json", image="{1}/a{0}.png", image_path="a{0}.png", size=(40, 20), **overrides
):
    files = {}
    for fields in enumerate(SPLITS):
        images = [{"id": 5, "file_name": image_path.format(*fields), "width": size[0], "height": size[1]}]
        content = {"images": images, "annotations": [WEAR, CHIP], "categories": CATEGORIES} | overrides
        files |= {file.format(*fields): json.dumps(content, indent=1), image.format(*fields): fields[0]}
    return files


def make_shape(points, shape_type="rectangle", label="wear"):
    return {"label": label, "points": points, "shape_type": shape_type}


RECTANGLE = make_shape([[10, 5], [20, 15]])


def make_labelme(
    file="{1}/a{0}.json", image="{1}/a{0}.png", image_path="a{0}.png", first=RECTANGLE, extra=(), **overrides
):
    files = {}
    for fields in enumerate(SPLITS):
        shapes = [first, make_shape([[0, 10], [20, 20]], label="chip"), *extra]
        content = {
            "shapes": shapes,
            "imagePath": image_path.format(*fields),
            "imageWidth": 40,
            "imageHeight": 20,
        } | overrides
        files |= {file.format(*fields): json.dumps(content, indent=1), image.format(*fields): fields[0]}
    return files


EQUIVALENT = {
    "coco": make_coco(),
    "official": make_coco("annotations/instances_{1}2017.json", "{1}2017/a{0}.png")
    | make_coco("annotations/person_keypoints_{1}2017.json", "{1}2017/a{0}.png", annotations=[WEAR])
    | {"annotations/captions_train2017.json": '{"images": [{"id": 1}], "annotations": [{"caption": "A ring"}]}'},
    "one image directory": make_coco("{1}.json", "images/a{0}.png")
    | {"all.json": make_coco()["train/_annotations.coco.json"]},
    "same names": make_coco("annotations/{1}.json", "images/{1}/a.png", "a.png"),
    "author's paths": make_coco("{1}.json", "pics/{0}/ü a.PNG", "C:\\Users\\me\\pics\\{0}\\ü a.png"),
    "byte order mark": {
        name: f"\ufeff{content}\r\n" if isinstance(content, str) else content for name, content in make_coco().items()
    },
    "dummy": make_coco(categories=[{"id": 0, "name": "rings", "supercategory": "none"}, *CATEGORIES]),
    "dummy of the same name": make_coco(
        categories=[{"id": 0, "name": "wear"}, *(category | {"supercategory": "wear"} for category in CATEGORIES)]
    ),
    "gaps": make_coco(
        categories=[{"id": 10, "name": "wear"}, {"id": 9, "name": "chip"}],
        annotations=[WEAR | {"category_id": "10", "image_id": 5.0}, CHIP | {"category_id": 9}],
    ),
    "crowd": make_coco(annotations=[WEAR, CHIP | {"iscrowd": 0}, {**WEAR, "bbox": [0, 0, 40, 20], "iscrowd": 1}]),
    "outline only": make_coco(annotations=[WEAR | {"bbox": [], "segmentation": [[10, 5, 20, 5], [15, 15]]}, CHIP]),
    "over the edge": make_coco(annotations=[WEAR, CHIP | {"bbox": [-1, "10", 21, 10.5]}]),
    "no size": make_coco(size=(0, None)),
    "labelme": make_labelme(),
    "other corners": make_labelme(first=make_shape([[20, 5], [10, 15]])),
    "four corners": make_labelme(first=make_shape([[20, 15], [10, 15], [10, 5], [20, 5]])),
    "circle": make_labelme(first=make_shape([[15, 10], [18, 14]], "circle")),
    "polygon": make_labelme(first=make_shape([[10, 5], [20, 9], [12.5, 15]], None)),
    "points and ignored": make_labelme(
        extra=[make_shape([[1, 1]], "point"), make_shape([[0, 0], [9, 9]], label="__ignore__")]
    ),
    "sibling directory": make_labelme("label/{1}/a.json", "data/{1}/a.png", "..\\..\\gone\\a.png"),
    "by path": make_labelme("json/{0}.json", "{1}/photo.png", "../{1}/photo.png"),
    "with unrelated files": make_labelme()
    | {"classes.txt": "wear\nchip", "notes.json": "[1]", "train/._a0.json": b"\xff"},
}


@pytest.mark.parametrize("name", EQUIVALENT)
def test_equivalent_layouts_give_the_same_labels(write_files, name):
    root = write_files(EQUIVALENT[name])
    dataset = read_dataset(root)
    assert dataset.classes == ("chip", "wear")
    for index, (sample,) in enumerate(dataset.splits.values()):
        assert EQUIVALENT[name][sample.path.relative_to(root).as_posix()] == index
        assert (sample.boxes.tolist(), sample.classes.tolist()) == (BOXES, [1, 0])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (make_coco(annotations=[WEAR | {"category_id": 7}]), "json, line 11, annotation 1: category_id 7 is not among"),
        (make_coco(annotations=[WEAR | {"image_id": 6}]), "annotation 1: image_id 6 is not among"),
        (make_coco(annotations=[WEAR | {"bbox": [1, 2, 3]}]), "annotation 1: needs a 'bbox'"),
        (make_coco(annotations=[WEAR | {"bbox": [1, 2, 3, float("nan")]}]), "'nan' is not a finite number"),
        (make_coco(annotations=[WEAR | {"bbox": [0.1, 0.1, 0.5, 0.5]}]), "takes pixels, not fractions"),
        (make_coco(categories=[*CATEGORIES, {"id": 2, "name": "x"}]), "category 2: another category has this id"),
        (make_coco(image_path="gone.png"), "line 3, image 5: there is no image gone.png, and it has boxes"),
        (make_coco(size=(20, 40)), "the size is 20x40, but the upright image is 40x20"),
        (make_coco() | {"valid/_annotations.coco.json": '{"images": [],\n"categories": [}'}, "line 2: not valid JSON"),
        (
            make_coco() | {"train/old.json": make_coco()["train/_annotations.coco.json"]},
            "describes a0.png, as does image 5 of",
        ),
        (make_coco("{1}.json", "x{0}/a.png", "a.png"), "could mean x0/a.png or x1/a.png"),
        (make_labelme() | {"valid/a1.json": ""}, "a1.json, line 1: not valid JSON"),
        (make_labelme(first=make_shape([10, 5])), ".json, line 3: a shape needs 'points'"),
        (make_labelme(first=make_shape([[0, 0], [1, 1]], label=" ")), "line 3: the class has no name"),
        (make_labelme() | {"lost.json": '{"shapes": [], "imagePath": "lost.png"}'}, "lost.json: no image of this name"),
        (
            make_labelme() | {"valid/a1.json": '{"shapes": [], "imagePath": "a1.png"}'},
            "the validation split has no boxes",
        ),
    ],
)
def test_error_names_the_file_line_and_cause(write_files, files, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_dataset(write_files(files))


def test_two_encodings_of_an_accent_are_one_class(write_files):
    extra = [RECTANGLE | {"label": name} for name in ("\u00e9clat", "e\u0301clat")]
    assert read_dataset(write_files(make_labelme(extra=extra))).classes == ("chip", "wear", "éclat")


def test_one_coco_file_can_be_given(write_files):
    images = [{"id": n, "file_name": f"{n}.png"} for n in range(5)]
    content = {"images": images, "categories": CATEGORIES, "annotations": [WEAR | {"image_id": n} for n in range(4)]}
    root = write_files({f"images/{n}.png": n for n in range(6)} | {"annotations/val.json": json.dumps(content)})
    dataset = read_dataset(root / "annotations/val.json")
    assert sorted(len(sample.boxes) for sample in dataset.samples) == [0, 1, 1, 1, 1]
    assert dataset.notes[0] == "Images that no COCO file lists, left out: 1 (images/5.png)."


def test_labelme_files_may_hold_their_images(write_files):
    root = write_files(make_labelme())
    expected = read_dataset(root).fingerprint
    for image in list(root.rglob("*.png")):
        content = json.loads(image.with_suffix(".json").read_text())
        content["imageData"] = base64.b64encode(image.read_bytes()).decode()
        image.with_suffix(".json").write_text(json.dumps(content))
        image.unlink()
    dataset = read_dataset(root, [root])
    assert dataset.fingerprint == expected
    assert read_pixels(dataset.val[0].path).shape == (20, 40, 3)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_drawn_before_the_exif_rotation_are_rotated_with_the_image(write_files, orientation):
    pixels = np.zeros((20, 40), np.uint8)
    pixels[2:8, 5:15] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", exif=exif)
    files = make_coco(annotations=[WEAR | {"bbox": [5, 2, 10, 6]}]) | {"train/a0.png": file.getvalue()}
    (sample,) = read_dataset(write_files(files)).train
    rows, columns = np.nonzero(read_pixels(sample.path)[..., 0])
    assert (sample.boxes[0] * [20, 40, 20, 40]).round().tolist() == [
        columns.min(),
        rows.min(),
        columns.max() + 1,
        rows.max() + 1,
    ]


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-5, 50) | st.floats(allow_nan=False) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=6,
)


@FAST_SETTINGS
@given(st.dictionaries(st.text(max_size=3), JSON_VALUES, max_size=4), st.sampled_from([None, 1]), st.data())
def test_streamed_items_match_the_standard_parser(document, indent, source):
    text = json.dumps(document, indent=indent)
    expected = [(key, item) for key, value in document.items() for item in (value if type(value) is list else [value])]
    assert [(key, value) for key, _, value in iterate_json_object(Path(), text)] == expected
    with pytest.raises(InputError, match="not valid JSON"):
        list(iterate_json_object(Path(), text[: source.draw(st.integers(1, len(text) - 1))]))


@FAST_SETTINGS
@given(st.sampled_from([*WEAR, "segmentation", "iscrowd", *RECTANGLE]), JSON_VALUES)
def test_any_value_gives_valid_boxes_or_names_its_line(write_files, key, value):
    files = (
        make_labelme(first=RECTANGLE | {key: value})
        if key in RECTANGLE
        else make_coco(annotations=[WEAR | {key: value}, CHIP])
    )
    directory = str(key in RECTANGLE)
    try:
        boxes = (
            read_dataset(write_files({f"{directory}/{name}": content for name, content in files.items()}) / directory)
            .train[0]
            .boxes
        )
    except InputError as error:
        assert ".json, line " in str(error)
    else:
        assert ((boxes[:, :2] >= 0) & (boxes[:, :2] < boxes[:, 2:]) & (boxes[:, 2:] <= 1)).all()
