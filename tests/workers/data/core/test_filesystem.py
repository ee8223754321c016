"""A server reads a data set that a remote user named, and must stay inside its allowed directories."""

import json

import pytest

from ghostgraft.errors import InputError
from ghostgraft.workers.data import read_dataset

ROW = "0 .5 .5 .2 .2"
INSIDE = {f"allowed/set/images/{n}.png": n for n in range(4)} | {f"allowed/set/labels/{n}.txt": ROW for n in range(4)}
OUTSIDE = {"private/images/secret.png": 9, "private/labels/secret.txt": ROW, "private/notes.txt": "secret secret"}


def make_config(train):
    return {"allowed/set/data.yaml": f"names: [a]\ntrain: {train}\n"}


def read_visible_output(root, path="allowed/set"):
    """Everything that the remote user can see: the error, or the notes and image paths."""
    try:
        dataset = read_dataset(root / path, [root / "allowed"])
    except InputError as error:
        return str(error)
    return repr([dataset.notes, [sample.path.resolve() for sample in (*dataset.train, *dataset.val, *dataset.test)]])


def test_allowed_data_set_reads_as_without_restriction(write_files):
    root = write_files(INSIDE | make_config("images"))
    (root / "alias").symlink_to("allowed")
    assert (
        read_dataset(root / "allowed/set", [root / "alias"]).fingerprint
        == read_dataset(root / "allowed/set").fingerprint
    )


@pytest.mark.parametrize(
    "train", ["../../private/images", "{}/private/images", "../../private/notes.txt", "{}/private/notes.txt"]
)
def test_a_path_outside_is_like_one_that_does_not_exist(write_files, tmp_path, train):
    root = write_files(INSIDE | make_config(train.format(tmp_path)))
    missing_output = read_visible_output(root)
    assert read_visible_output(write_files(OUTSIDE)) == missing_output


def test_a_list_file_cannot_name_images_outside(write_files):
    root = write_files(
        INSIDE | OUTSIDE | make_config("list.txt") | {"allowed/set/list.txt": "../../private/images/secret.png"}
    )
    assert "list.txt, line 1: there is no image" in read_visible_output(root)


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("images/more", "private/images"),
        ("images/7.png", "private/images/secret.png"),
        ("labels/0.txt", "private/notes.txt"),
        ("data.yaml", "private/notes.txt"),
    ],
)
def test_links_do_not_lead_outside(write_files, link, target):
    root = write_files(INSIDE | OUTSIDE | make_config("images"))
    (root / "allowed/set" / link).unlink(missing_ok=True)
    (root / "allowed/set" / link).symlink_to(root / target)
    assert "is outside" in read_visible_output(root)
    assert "secret" not in read_visible_output(root)


@pytest.mark.parametrize("path", ["private", "allowed/../private/notes.txt", "nowhere"])
def test_data_set_path_must_be_allowed(write_files, path):
    assert "is outside" in read_visible_output(write_files(INSIDE | OUTSIDE), path)


@pytest.mark.parametrize("image_path", ["../../private/images/secret.png", "{}/private/images/secret.png"])
@pytest.mark.parametrize("file_name", ["coco.json", "labelme.json", "voc.xml"])
def test_annotations_cannot_name_images_outside(write_files, tmp_path, image_path, file_name):
    image_path = image_path.format(tmp_path)
    box = {"image_id": 1, "category_id": 1, "bbox": [1, 1, 5, 5]}
    coco = {
        "images": [{"id": 1, "file_name": image_path}],
        "annotations": [box],
        "categories": [{"id": 1, "name": "a"}],
    }
    texts = {
        "coco.json": json.dumps(coco),
        "labelme.json": json.dumps({"imagePath": image_path}),
        "voc.xml": f"<annotation><filename>{image_path}</filename></annotation>",
    }
    assert "no image" in read_visible_output(write_files(OUTSIDE | {f"allowed/set/{file_name}": texts[file_name]}))
