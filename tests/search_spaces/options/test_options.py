"""The contract of an option, for each built-in one and the user-defined example, in every model family."""

from copy import deepcopy
from functools import cache
from pathlib import Path

import pytest
import torch
from helpers import calibrate_batch_norm
from torch.utils.flop_counter import FlopCounterMode

from ghostgraft import InputError
from ghostgraft.search_spaces.model.builder import DetectionModel, ModelSpec
from ghostgraft.search_spaces.model.graph import copy_with_layers, find_consumer_convs
from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.search_spaces.model.validation import get_rows
from ghostgraft.search_spaces.options import OPTIONS
from ghostgraft.search_spaces.options.dcn import DeformableConv2d
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.space_spec import SpaceSpec
from ghostgraft.search_spaces.transforms.editor import ModelEditor
from ghostgraft.search_spaces.transforms.space_builder import CUSTOM_FLOP_FORMULAS, build_space
from ghostgraft.workers.inference.export import serialize_pt
from ghostgraft.workers.inference.fusion import fuse_model
from ghostgraft.workers.tasks.batches import Batch
from ghostgraft.workers.tasks.head_outputs import compute_head_outputs
from ghostgraft.workers.tasks.registry import get_task

EXAMPLE = Path(__file__).parents[3] / "examples" / "separable.py"
FAMILIES = ["yolov5{}-classic", "yolov5{}u", "yolov8{}", "yolo11{}", "yolo12{}", "yolo26{}"]
STAGES = ("C3", "C2f", "C3k2", "A2C2f")


@cache
def load_model_and_space(name, block):
    loaded = load_model(name, block).with_classes(("a", "b"))
    return loaded, build_space(loaded.model, 64, SpaceSpec(options=["separable"] if block else list(OPTIONS)))


@pytest.fixture(
    params=[(family.format("n"), option) for family in FAMILIES for option in [*OPTIONS, "separable"]], ids=str
)
def case(request):
    """A model, its space, and the plan that has one option wherever it fits."""
    name, option = request.param
    loaded, space = load_model_and_space(name, None if option in OPTIONS else EXAMPLE)
    plan = Plan.from_choices({site: option for site, other in space.choices if other == option})
    assert len(plan) >= 4
    return loaded, space, plan


@torch.no_grad()
def compute_outputs(model):
    """Raw outputs for fixed images, in float64 because a random network amplifies rounding errors."""
    images = torch.rand(2, 3, 64, 64, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    outputs = compute_head_outputs(model.double(), images)[0]
    assert (outputs["boxes"][0] - outputs["boxes"][1]).abs().max() > 0.1  # they depend on the image
    return {name: outputs[name] for name in ("boxes", "scores")}


def test_option_builds_trains_saves_and_loads(case, tmp_path):
    loaded, space, plan = case
    model = ModelEditor(loaded.model).apply_plan(plan)
    size = space.size(plan)
    with FlopCounterMode(display=False, custom_mapping=CUSTOM_FLOP_FORMULAS) as counter, torch.no_grad():
        model(torch.zeros(1, 3, 64, 64))
    assert size.params == sum(parameter.numel() for parameter in model.parameters())
    assert size.gflops == pytest.approx(counter.get_total_flops() / 1e9)

    boxes = torch.tensor([[0.1, 0.1, 0.4, 0.5], [0.0, 0.1, 1.0, 0.9]])
    batch = Batch(
        images=torch.rand(2, 3, 64, 64), image_indices=torch.tensor([0, 1]), boxes=boxes, classes=torch.tensor([0, 1])
    )
    before = {site: [parameter.clone() for parameter in model.model[site].parameters()] for site in plan.sites}
    get_task(model).create_label_loss(model)(compute_head_outputs(model.train(), batch.images), batch).backward()
    torch.optim.Adam(model.parameters()).step()
    for site in plan.sites:
        assert all(parameter.grad.isfinite().all() for parameter in model.model[site].parameters())
        assert not all(map(torch.equal, model.model[site].parameters(), before[site]))

    calibrate_batch_norm(model).half().float()  # the file holds fp16
    (tmp_path / "model.pt").write_bytes(serialize_pt(model, 64, {}))
    reloaded = load_model(str(tmp_path / "model.pt"), EXAMPLE if loaded.spec.block else None).model
    expected = compute_outputs(model)
    torch.testing.assert_close(compute_outputs(reloaded), expected)
    fused_model = fuse_model(reloaded)
    torch.testing.assert_close(compute_outputs(fused_model), expected, rtol=1e-4, atol=1e-4)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in fused_model.modules())


def test_folding_adapters_preserves_outputs(case):
    loaded, _, plan = case
    editor = ModelEditor(loaded.model)
    replacements = editor.build_replacement_blocks(plan)
    adapters = [replacement.map for replacement in replacements.by_site.values() if replacement.map]
    assert len(adapters) >= 3
    for adapter in adapters:  # shuffles and doubles the channels, which fp32 does without rounding
        adapter.weight.data = 2 * adapter.weight.data[torch.randperm(adapter.in_channels)]
    composed_model = calibrate_batch_norm(copy_with_layers(deepcopy(loaded.model), replacements.by_site))
    restored = editor.restore_model(plan, composed_model.state_dict())
    torch.testing.assert_close(compute_outputs(restored), compute_outputs(composed_model))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("scale", "nsmlx")
def test_every_stage_is_a_site_at_every_scale(family, scale):
    model = load_model(family.format(scale)).model
    stages = {site: layer for site, layer in enumerate(model.model) if type(layer).__name__ in STAGES}
    assert len(stages) == 8
    for layer in stages.values():
        has_only_attention = type(layer).__name__ == "A2C2f" and isinstance(layer.m[0], torch.nn.Sequential)
        assert [name for name, option in OPTIONS.items() if not option.fits(layer)] == ["dcn"] * has_only_attention


@pytest.mark.parametrize("name", ["yolo11m", "yolo12l"])
def test_ultralytics_builds_ghost_plans_from_their_yaml(name):
    """Its scales m, l and x change the arguments of stages, and its head depends on which stages are left."""
    model = load_model(name).model
    changed = ModelEditor(model).apply_plan(Plan.from_choices(dict(build_space(model, 64).choices)))
    assert sum(row[2] == "C3Ghost" for row in get_rows(changed.yaml)) == 7
    DetectionModel(changed.yaml, verbose=False).load_state_dict(changed.state_dict())


@pytest.mark.parametrize("plan", ["2=dcn", "2=ghost,4=ghost,6=ghost,8=ghost,13=ghost,16=ghost,19=ghost,22=ghost"])
def test_ultralytics_rejects_a_yaml_that_it_would_build_as_another_model(plan):
    with pytest.raises(KeyError, match=r"C3k2\+"):
        DetectionModel(
            ModelEditor(load_model_and_space("yolo11n", None)[0].model).apply_plan(Plan.parse(plan)).yaml, verbose=False
        )


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_dcn_starts_as_an_exact_copy(family):
    loaded, space = load_model_and_space(family.format("n"), None)
    teacher = calibrate_batch_norm(deepcopy(loaded.model))
    plan = Plan(tuple(choice for choice in space.choices if choice[1] == "dcn"))
    student = ModelEditor(teacher).apply_plan(plan, copy_exact=True)
    torch.testing.assert_close(compute_outputs(student), compute_outputs(teacher))


def test_deformable_conv_follows_offsets_and_masks_under_autocast():
    conv = DeformableConv2d(4, 6)
    features = torch.randn(1, 4, 8, 8)
    conv.steer.bias.data = torch.tensor([0.0, 1.0] * 9 + [30.0] * 9)  # one pixel to the right, and full weight
    with torch.autocast("cpu", torch.bfloat16):
        output = conv(features)
        assert conv(features.bfloat16()).dtype == torch.bfloat16
    plain = torch.nn.functional.conv2d(features, conv.weight, padding=1)
    torch.testing.assert_close(output[..., :-1], plain[..., 1:])


def test_dcn_adds_the_flops_of_its_offset_conv():
    layer = load_model_and_space("yolov5nu", None)[1].layers[13]  # one bottleneck of 64 channels, on 4x4 cells
    assert layer.options["dcn"].gflops - layer.size.gflops == pytest.approx(2 * 27 * 64 * 9 * 16 / 1e9)


@pytest.mark.parametrize("name", ["yolov8n", "yolo12n"])
@torch.no_grad()
def test_ghost_reproduces_a_stage_whose_units_are_identities(name):
    layer = calibrate_batch_norm(deepcopy(load_model_and_space(name, None)[0].model)).model[6]
    features = torch.randn(2, 128, 4, 4)
    block = OPTIONS["ghost"].build(layer).eval()
    OPTIONS["ghost"].inherit(block, layer, layer(features))
    layer.m = torch.nn.ModuleList(torch.nn.Identity() for _ in layer.m)
    block.m = torch.nn.Identity()
    block.cv3.bn = layer.cv2.bn
    block.cv1.bn.eps = block.cv2.bn.eps = layer.cv1.bn.eps
    torch.testing.assert_close(block(features), layer(features), rtol=1e-4, atol=1e-4)


def test_layer_read_by_a_depthwise_conv_gets_no_adapter(tiny):
    yaml = {**tiny.spec.yaml, "head": [[-1, 1, "DWConv", [64, 3]], [[5], 1, "Detect", ["nc"]]]}
    replacements = ModelEditor(ModelSpec(yaml=yaml, classes=("a",)).build_model()).build_replacement_blocks(
        Plan.parse("3=ghost,4=ghost")
    )
    assert replacements.by_site[3].map is not None
    assert replacements.by_site[4].map is None


def test_layer_read_by_yolov9_auxiliary_branch_gets_no_adapter(tiny):
    branch = [[4, 1, "CBLinear", [[64]]], [4, 1, "Conv", [64]], [[5, 6], 1, "CBFuse", [[0]]]]
    yaml = {**tiny.spec.yaml, "head": [*branch, [[7], 1, "Detect", ["nc"]]]}
    replacements = ModelEditor(ModelSpec(yaml=yaml, classes=("a",)).build_model()).build_replacement_blocks(
        Plan.parse("3=ghost,4=ghost,6=ghost")
    )
    assert [site for site, replacement in replacements.by_site.items() if replacement.map] == [3]


@pytest.mark.parametrize(("name", "site"), [("yolo12l", 5), ("yolo26n", 8)])
def test_layer_that_enters_a_residual_sum_has_no_consumer_convs(name, site):
    assert find_consumer_convs(load_model(name).model, site, output_channels=[8] * 9) is None


def test_blocks_keep_a_custom_activation(tiny):
    model = ModelSpec(yaml={**tiny.spec.yaml, "activation": "nn.LeakyReLU(1e-2)"}, classes=("a",)).build_model()
    changed = ModelEditor(model).apply_plan(Plan.parse("1=ghost,2=ghost"))
    assert not any(isinstance(module, torch.nn.SiLU) for module in changed.modules())


def test_yolov5_has_the_sixteen_sites_of_the_paper():
    sites = [1, 2, 3, 4, 5, 6, 7, 8, 10, 13, 14, 17, 18, 20, 21, 23]
    assert build_space(load_model_and_space("yolov5n-classic", None)[0].model, 64).choices == [
        (site, "ghost") for site in sites
    ]


@pytest.mark.parametrize("plan", ["0=ghost", "9=ghost", "99=ghost", "7=dcn"])
def test_plan_outside_the_space_is_rejected(plan):
    _, space = load_model_and_space("yolov5nu", None)
    with pytest.raises(InputError, match=f"no choice {plan}"):
        space.inspect_plan(Plan.parse(plan))
