import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ghostgraft.errors import InputError
from ghostgraft.workers.data import read_dataset

BOXES = [[0.25, 0.25, 0.75, 0.5], [0.0, 0.5, 0.5, 1.0]]
FIRST_XML = "Annotations/a0.xml"


def make_xml(corners=(10, 5, 30, 10), size=(40, 20), second=(0, 10, 20, 20), filename="stale.jpg"):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    return (
        f"<annotation><filename>{filename}</filename>\n"
        f"<size><width>{size[0]}</width><height>{size[1]}</height></size>\n"
        f"<object><name>wear</name>{box.format(*corners)}</object>\n"
        f"<object><part><name>tip</name>{box.format(1, 1, 2, 2)}</part>\n"
        f"<name> chip </name>{box.format(*second)}</object></annotation>"
    )


def make_layout(image="JPEGImages/a{0}.png", label="Annotations/a{0}.xml"):
    files = {}
    for index, split in enumerate(("train", "valid", "test")):
        files |= {image.format(index, split): index, label.format(index, split): make_xml()}
    return files


def make_lists(**splits):
    return {f"ImageSets/Main/{split}.txt": text for split, text in splits.items()}


CLEAN = make_layout() | make_lists(train="a0\n", val="a1\n", test="a2\n")
EQUIVALENT = {
    "clean": CLEAN,
    "devkit": {f"VOCdevkit/VOC2007/{name}": content for name, content in CLEAN.items()},
    "trainval too": CLEAN | make_lists(trainval="a0\na1\n", wear_train="a0 1\n"),
    "trainval and val": make_layout() | make_lists(trainval="a0\na1", val="a1", test="a2"),
    "trainval and train": make_layout() | make_lists(trainval="a0\na1", train="a0", test="a2"),
    "no train list": make_layout() | make_lists(valid="\ufeffJPEGImages\\a1.png\r\n\r\n", test="a2.png"),
    "beside": make_layout("{1}/a{0}.PNG", "{1}/a{0}.XML"),
    "same names": make_layout("images/{1}/a.png", "xml/{1}/a.xml"),
    "masks": CLEAN | {"Attention/a0.png": 7, "SegmentationClass/a0.png": 8, "tool.xml": "<settings/>"},
    "by filename": {name.replace("a0.xml", "x.xml"): content for name, content in CLEAN.items()}
    | {"Annotations/x.xml": make_xml(filename="C:\\set\\a0.png")},
    "lists beside": make_layout() | {"train.txt": "a0", "val.txt": "JPEGImages/a1.png", "test.txt": "A2"},
    "size 0": CLEAN | {FIRST_XML: make_xml(size=(0, 0))},
    "decimals": CLEAN | {FIRST_XML: "\ufeff" + make_xml(("10.0", " 5.00", "30.", "1e1"), ("40.0", ""))},
    "swapped corners": CLEAN | {FIRST_XML: make_xml((30, 10, 10, 5))},
    "over the edge": CLEAN | {FIRST_XML: make_xml(second=(-1, 10, 20, 21))},
    "resized": CLEAN | {FIRST_XML: make_xml((20, 10, 60, 20), (80, 40), (0, 20, 40, 40))},
}


@pytest.mark.parametrize("name", EQUIVALENT)
def test_equivalent_layouts_give_the_same_labels(write_files, name):
    root = write_files(EQUIVALENT[name])
    dataset = read_dataset(root)
    assert dataset.classes == ("chip", "wear")
    for index, (sample,) in enumerate((dataset.train, dataset.val, dataset.test)):
        assert EQUIVALENT[name][sample.path.relative_to(root).as_posix()] == index
        assert (sample.boxes.tolist(), sample.classes.tolist()) == (BOXES, [1, 0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({FIRST_XML: make_xml()[:-5]}, "a0.xml, line 5: not valid XML"),
        ({FIRST_XML: '<?xml version="1.0" encoding="gbk"?>' + make_xml()}, "a0.xml, line 1: multi-byte"),
        ({FIRST_XML: make_xml(("x", 1, 2, 2))}, "a0.xml, line 3: 'x' is not a finite number"),
        ({FIRST_XML: make_xml(("", 1, 2, 2))}, "a0.xml, line 3: <object> has no bndbox/xmin"),
        ({FIRST_XML: make_xml().replace("wear", "")}, "a0.xml, line 3: <object> has no name"),
        ({FIRST_XML: make_xml(size=(20, 40))}, "the size is 20x40, but the upright image is 40x20"),
        ({FIRST_XML: "<annotation/>"}, "the training split has no boxes"),
        ({FIRST_XML: make_xml((0.25, 0.25, 0.75, 0.5), second=(0, 0.5, 0.5, 1))}, "takes pixels, not fractions"),
        ({"Annotations/lost.xml": make_xml()}, "lost.xml: no image of this name"),
        ({"Annotations/copy.xml": make_xml(filename="a0.png")}, "copy.xml: describes"),
        (make_lists(val="a1\nlost"), "val.txt, line 2: there is no image lost"),
    ],
)
def test_error_names_the_file_line_and_cause(write_files, change, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_dataset(write_files(CLEAN | change))


def test_validation_directory_with_no_annotations_is_rejected(write_files):
    files = make_layout("{1}/a{0}.png", "{1}/a{0}.xml")
    del files["valid/a1.xml"]
    with pytest.raises(InputError, match="the validation split has no boxes"):
        read_dataset(write_files(files))


def test_notes_count_difficult_unlisted_and_background_images(write_files):
    difficult = make_xml().replace("</name>", "</name><difficult>1</difficult>", 1)
    dataset = read_dataset(
        write_files(
            CLEAN | {FIRST_XML: difficult, "JPEGImages/b.png": 7, "JPEGImages/c.png": 8} | make_lists(train="a0\nb")
        )
    )
    assert dataset.notes[:-2] == (
        "Boxes marked difficult, ignored in training and scoring: 1 (Annotations/a0.xml, line 3).",
        "Images that are in no list of a split, left out: 1 (JPEGImages/c.png).",
        "Images with no label file, taken as background: 1 (JPEGImages/b.png).",
    )


@settings(derandomize=True, max_examples=50, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.tuples(*[st.floats() | st.integers(-5, 45)] * 4))
def test_any_corners_give_valid_boxes_or_name_their_line(write_files, corners):
    try:
        boxes = read_dataset(write_files(CLEAN | {FIRST_XML: make_xml(corners)})).train[0].boxes
    except InputError as error:
        assert "a0.xml, line 3" in str(error)
    else:
        assert ((boxes[:, :2] >= 0) & (boxes[:, :2] < boxes[:, 2:]) & (boxes[:, 2:] <= 1)).all()
