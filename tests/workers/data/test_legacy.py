"""A stored run resumes on the labels and splits that its release read."""

import json

import pytest

from ghostgraft.workers.data import read_dataset
from ghostgraft.workers.data.reader import scan_dataset

COUNT = 10
ROW = "0 .5 .5 .5 .5\n"


def make_images(pattern, indices=range(COUNT)):
    """40x20 PGM data, whose bytes do not depend on a codec's version."""
    return {pattern.format(index): b"P5 40 20 255 " + bytes([index]) * 800 for index in indices}


def repeat_file(pattern, content, indices=range(COUNT)):
    return {pattern.format(index): content for index in indices}


def make_list(indices):
    return "".join(f"images/{index}.png\n" for index in indices)


def make_voc(extra="", name="a", size=(40, 20)):
    box = "<bndbox><xmin>{}</xmin><ymin>2</ymin><xmax>18</xmax><ymax>12</ymax></bndbox>"
    objects = (
        f"<object><name>a</name>{box.format(2)}</object><object><name>{name}</name>{box.format(9)}{extra}</object>"
    )
    xml = f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{objects}</annotation>"
    return IMAGES | repeat_file("xml/{}.xml", xml)


def make_coco(is_crowd):
    annotations = [
        {"image_id": index, "category_id": 1, "bbox": [x, 2, 10, 10], "iscrowd": flag}
        for index in range(COUNT)
        for x, flag in ((2, 0), (20, is_crowd))
    ]
    images = [{"id": index, "file_name": f"{index}.png"} for index in range(COUNT)]
    document = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "a"}]}
    return IMAGES | {"labels.json": json.dumps(document)}


def make_labelme(group_id):
    shapes = [{"label": "a", "points": [[x, 2], [x + 9, 9]], "group_id": group_id} for x in (2, 20)]
    return IMAGES | repeat_file("images/{}.json", json.dumps({"shapes": shapes}))


IMAGES = make_images("images/{}.png")
YOLO = IMAGES | repeat_file("labels/{}.txt", ROW) | {"classes.txt": "a"}
ROTATION = "<attributes><attribute><name>rotation</name><value>30</value></attribute></attributes>"
UNCHANGED = {
    "whitespace before the XML declaration": IMAGES
    | repeat_file("xml/{}.xml", '\ufeff\r\n<?xml version="1.0"?>\r\n' + make_voc()["xml/0.xml"]),
    "yolo": YOLO,
    "voc": make_voc("<difficult>0</difficult>"),
    "coco": make_coco(0),
    "labelme": make_labelme(None),
}
CHANGED_AFTER_0_3_2 = {
    "difficult": make_voc("<difficult>1</difficult>"),
    "crowd": make_coco(1),
    "group_id": make_labelme(0),
    "obj.data": YOLO
    | {"obj.data": "train = a.txt\nvalid = b.txt", "a.txt": make_list(range(4)), "b.txt": make_list(range(4, COUNT))},
    "runs": YOLO | make_images("runs/detect/predict/{}.png", [77]),
    "no-break space": YOLO | {"data.yaml": "train: images\nnames: ['a,\u00a0b']"},
}
CHANGED_AFTER_0_1_0 = {
    "rotation": make_voc(ROTATION),
    "decomposed name": make_voc(name="e\u0301"),
    "swapped size": make_voc(size=(20, 40)),
    "lists": YOLO | {"train.txt": make_list(range(4)), "val.txt": make_list(range(4, COUNT))},
    "label case": YOLO | make_images("images/a{}.png", [77]) | {"labels/A77.txt": ROW},
    "run with weights": YOLO | make_images("out/{}.png", [77]) | {"out/args.yaml": "", "out/weights/best.pt": ""},
}
# Recorded with release 0.3.2; those of CHANGED_AFTER_0_1_0 with its rules for runs of 0.1.0.
FINGERPRINTS = {
    "yolo": "b34528646c245d65fa484eb6b19db2e7235979b46dc57881a72965627b96c215",
    "voc": "2cb0975e6d29b413214ddce3054afd916939877df4e1f92feab30d318bb1e0c8",
    "coco": "0a271eac9d930f469e7ccf2ddef975f730bf977a833d9ac39ce1cac986e8197b",
    "labelme": "d6f55ac402aa68b88aa0027994f742b12dea30f9df8f99a53749930c1285606a",
    "difficult": "2cb0975e6d29b413214ddce3054afd916939877df4e1f92feab30d318bb1e0c8",
    "crowd": "778c759f2d803fdd4c5cc2d46921fcc125614a0896659b4ea25a022c37b6ff53",
    "group_id": "d6f55ac402aa68b88aa0027994f742b12dea30f9df8f99a53749930c1285606a",
    "obj.data": "b34528646c245d65fa484eb6b19db2e7235979b46dc57881a72965627b96c215",
    "runs": "22034174b4ae23b8a1d2a1af3295c28d45ba5d1d387d6975535d5713c3d70b04",
    "no-break space": "109e86c4249eefea8b177b5fa475d99320e87e4bd2807f66824f53df9b834fed",
    "whitespace before the XML declaration": "2cb0975e6d29b413214ddce3054afd916939877df4e1f92feab30d318bb1e0c8",
    "rotation": "2cb0975e6d29b413214ddce3054afd916939877df4e1f92feab30d318bb1e0c8",
    "decomposed name": "74983910cf1e18395b2492b7c60ba3cc5f1509858971d32ea343497e4be3c4b4",
    "swapped size": "f98162cc82699779f0b39d1487cd4fcccfc1ceed29a80641a65c1b5821d8a5a4",
    "lists": "b34528646c245d65fa484eb6b19db2e7235979b46dc57881a72965627b96c215",
    "label case": "22034174b4ae23b8a1d2a1af3295c28d45ba5d1d387d6975535d5713c3d70b04",
    "run with weights": "22034174b4ae23b8a1d2a1af3295c28d45ba5d1d387d6975535d5713c3d70b04",
}


@pytest.mark.parametrize("name", UNCHANGED)
def test_fingerprint_is_stable_where_the_reading_is_unchanged(write_files, name):
    assert read_dataset(write_files(UNCHANGED[name])).fingerprint == FINGERPRINTS[name]


@pytest.mark.parametrize("name", CHANGED_AFTER_0_3_2 | CHANGED_AFTER_0_1_0)
def test_stored_fingerprint_selects_the_earlier_rules(write_files, name):
    root = write_files((CHANGED_AFTER_0_3_2 | CHANGED_AFTER_0_1_0)[name])
    resumed = read_dataset(root, fingerprint=FINGERPRINTS[name])
    assert resumed.fingerprint == FINGERPRINTS[name]
    assert not any(sample.ignored for sample in resumed.samples)
    assert scan_dataset(root).build_dataset().fingerprint != FINGERPRINTS[name]
