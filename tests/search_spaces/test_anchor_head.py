"""The anchor head, and the model sizes that the papers report for classic YOLOv5s."""

import pytest
import torch

from ghostgraft import InputError, inspect
from ghostgraft.search_spaces.anchor_head import AnchorDetect
from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.search_spaces.model_names import validate_model_name
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.transforms.space_builder import build_space


def make_ghost_plan(*sites):
    return Plan.from_choices(dict.fromkeys(sites, "ghost"))


def build_classic_space(class_count):
    model = load_model("yolov5s-classic").with_classes(tuple(map(str, range(class_count)))).model
    return build_space(model, 640)


def test_sizes_match_first_paper_on_coco():
    coco = build_classic_space(80)
    assert coco.size(Plan()).params == 7_235_389
    assert coco.size(make_ghost_plan(7, 8, 23)).params == 5_415_869
    assert coco.size(make_ghost_plan(6, 7, 17, 20, 21, 23)).params == 5_090_925


def test_sizes_match_first_paper_on_rings():
    rings = build_classic_space(4)
    order = (7, 23, 17, 21, 20, 6)
    baseline = rings.size(Plan())
    sizes = [rings.size(make_ghost_plan(*order[: count + 1])) for count in range(6)]
    assert baseline.params == 7_030_417
    assert [round(100 * size.params / baseline.params, 1) for size in sizes] == [91.7, 82.9, 82.4, 78.2, 76.0, 69.5]
    assert sizes[-1].gflops == pytest.approx(12.2, abs=0.1)
    assert round(100 * (1 - sizes[-1].gflops / baseline.gflops), 1) == 23.1


def test_sizes_match_second_paper():
    ghostv2_plan = "2=ghostv2,4=ghostv2,6=ghostv2,8=ghostv2"
    plans = (ghostv2_plan, f"{ghostv2_plan},13=dcn,17=dcn,20=dcn,23=dcn")
    sizes = [inspect("yolov5s-classic", classes=5, plan=plan) for plan in plans]
    millions = [sizes[0].baseline_params / 1e6, *(size.params / 1e6 for size in sizes)]
    assert millions == pytest.approx([7.03, 5.92, 6.07], abs=0.02)


def test_ultralytics_rejects_the_classic_yaml():
    with pytest.raises(TypeError):
        DetectionModel(load_model("yolov5n-classic").spec.yaml, verbose=False)


def test_classic_names_are_valid_but_have_no_weights():
    assert validate_model_name("yolov5x-classic")
    for name, message in (("yolov5s-classic.pt", "does not exist"), ("yolov5s_classic", "mean yolov5s-classic")):
        with pytest.raises(InputError, match=message):
            validate_model_name(name)


@pytest.mark.parametrize("class_count", [1, 2])
@torch.no_grad()
def test_head_decodes_as_published_in_ultralytics_layout(class_count):
    head = AnchorDetect(class_count, [[10, 20, 30, 40]], [1], torch.tensor([8.0])).eval()
    head.m[0].weight.zero_()
    head.m[0].bias.copy_(torch.tensor([0.75, 0.25, 0.75, 0.5, 0.8, 0.5, 0.25])[: 5 + class_count].logit().repeat(2))
    predictions = head([torch.zeros(1, 1, 2, 3)])[0]
    assert predictions.shape == (1, 4 + class_count, 2 * 2 * 3)
    last_cell = [(2 + 1.0) * 8, (1 + 0.0) * 8, 30 * 1.5**2, 40]
    assert predictions[0, :, -1].tolist() == pytest.approx(last_cell + ([0.8] if class_count == 1 else [0.4, 0.2]))
