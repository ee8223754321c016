"""The contract of the pruning options, in every model family."""

import random
import weakref
from copy import deepcopy

import numpy as np
import pytest
import torch
from helpers import calibrate_batch_norm, save_checkpoint
from torch.utils.flop_counter import FlopCounterMode
from ultralytics import YOLO

from ghostgraft import InputError, inspect
from ghostgraft.search_spaces.model.builder import DetectionModel, ModelSpec
from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.space_spec import SpaceSpec
from ghostgraft.search_spaces.transforms.editor import ModelEditor, restrict_to_strides
from ghostgraft.search_spaces.transforms.space_builder import CUSTOM_FLOP_FORMULAS, build_space
from ghostgraft.workers.data import read_dataset
from ghostgraft.workers.data.pixel_store import load_splits
from ghostgraft.workers.device import detect_device
from ghostgraft.workers.distillation.activation_cache import ActivationCache
from ghostgraft.workers.distillation.weight_transfer import WeightSource
from ghostgraft.workers.inference.export import serialize_pt
from ghostgraft.workers.recipe import DEFAULT_RECIPE
from ghostgraft.workers.tasks.batches import Batch, BatchSampler
from ghostgraft.workers.tasks.head_outputs import compute_head_outputs
from ghostgraft.workers.tasks.registry import get_task

BOXES = torch.tensor([[0.1, 0.1, 0.4, 0.5], [0.0, 0.1, 1.0, 0.9]])


def make_batch(image_count):
    return Batch(torch.rand(image_count, 3, 64, 64), torch.tensor([0, 1]), BOXES, torch.tensor([0, 1]))


def make_weight_source(model, image_count=4):
    return WeightSource(model, [make_batch(image_count)], DEFAULT_RECIPE)


def build_with_narrowed_head(tiny):
    """Return a model as runs of formats 1 to 3 deliver them."""
    baseline = tiny.spec.model_copy(update={"keeps_head_widths": True}).build_model()
    return ModelEditor(baseline).apply_plan(Plan.parse("3=w50,p3=box25_cls50"))


def build_with_head(tiny, *rows):
    return ModelSpec(yaml={**tiny.spec.yaml, "head": list(rows)}, classes=("a", "b")).build_model()


@pytest.mark.parametrize("name", ["yolov5n-classic", "yolov5n", "yolov8n", "yolo11n", "yolo12n", "yolo26n"])
def test_random_plan_has_the_predicted_size_gets_every_weight_and_reloads(name, tmp_path):
    teacher = calibrate_batch_norm(load_model(name).with_classes(("a", "b")).model)
    space = build_space(teacher, 64, "full")
    editor = ModelEditor(teacher)
    rng = random.Random(name)
    for _ in range(4):
        choices = {site: rng.choice(options) for site, options in space.options.items() if rng.random() < 0.7}
        plan = space.normalize_plan(Plan.from_choices(choices))
        model = editor.apply_plan(plan)
        with FlopCounterMode(display=False, custom_mapping=CUSTOM_FLOP_FORMULAS) as counter, torch.no_grad():
            model(torch.zeros(1, 3, 64, 64))
        assert space.size(plan).params == sum(parameter.numel() for parameter in model.parameters())
        tolerance = 0.03 if "ghostv2" in plan.blocks.values() else 0.01  # its attention has fewer positions
        assert space.size(plan).gflops == pytest.approx(counter.get_total_flops() / 1e9, rel=tolerance)

    for module_name, parameter in model.named_parameters():
        if "dfl" not in module_name:
            parameter.data.fill_(torch.nan)
    make_weight_source(calibrate_batch_norm(editor.apply_plan(Plan.from_choices(plan.blocks)))).initialize_student(
        model
    )
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    (tmp_path / "model.pt").write_bytes(serialize_pt(model, 64, {}))
    torch.testing.assert_close(
        load_model(str(tmp_path / "model.pt")).model.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize("name", ["yolov5n", "yolo11n", "yolo26n"])
@pytest.mark.parametrize("levels", ["p3_via_p4", "p4_p5"])
def test_stock_trainer_rebuilds_a_pruned_model_with_the_same_outputs(name, levels):
    teacher = calibrate_batch_norm(load_model(name).with_classes(("a", "b")).model)
    space = build_space(teacher, 64, "full")
    choices = {site: options[-1] for site, options in space.options.items() if site != "levels"}
    pruning = Plan.from_choices(choices).with_choice("levels", levels).pruning
    model = ModelEditor(teacher).apply_plan(space.normalize_plan(Plan.from_choices(pruning)))
    make_weight_source(teacher).initialize_student(model)
    rebuilt = DetectionModel(deepcopy(model.yaml), verbose=False)  # as the trainer does
    rebuilt.load(model, verbose=False)
    images = torch.rand(2, 3, 64, 64)
    assert model.yaml["activation"] == "nn.ReLU()"
    torch.testing.assert_close(rebuilt.eval()(images)[0], model(images)[0])


def test_stock_trainer_stops_at_a_head_that_it_would_reset(tiny, tmp_path):
    narrowed = build_with_narrowed_head(tiny)
    path = tmp_path / "best.pt"
    path.write_bytes(serialize_pt(narrowed, 64, {}))
    stock_model = YOLO(path)
    assert stock_model.task == "detect"
    assert len(stock_model.predict(np.zeros((64, 64, 3), np.uint8), verbose=False)) == 1
    with pytest.raises(KeyError, match="ghostgraft finetune"):
        DetectionModel(stock_model.model.yaml, verbose=False)
    assert load_model(str(path)).model.yaml["head_widths"] == [[16, 16]]


@pytest.mark.parametrize("reg_max", [1, 8])
@torch.no_grad()
def test_head_with_fewer_bins_starts_with_the_boxes_of_its_teacher(teacher, rings, reg_max):
    sampler = BatchSampler(load_splits(read_dataset(rings), 64, 16).train, 32, detect_device(use_gpu=False))
    model = ModelEditor(teacher).apply_plan(Plan.parse(f"reg_max={reg_max}"))
    with torch.enable_grad():
        WeightSource(deepcopy(teacher), [sampler.draw_batch(0, 0, mosaic=False)], DEFAULT_RECIPE).initialize_student(
            model
        )
    images = sampler.draw_batch(0, 1, mosaic=False).images
    expected = teacher(images)[0].mT
    is_object = expected[..., 4:].amax(dim=2) > 0.25
    errors = (model(images)[0].mT - expected)[is_object][:, :4].abs()
    assert len(errors) > 30
    assert errors.mean() < 2  # pixels, a quarter of the stride


@pytest.mark.parametrize(
    ("name", "max_box_side", "levels", "reg_max"),
    [
        ("yolov5n", 38, {"p3", "p3_p4", "p4"}, ["8", "4", "1"]),
        ("yolov5n", 89, {"p3", "p3_p4", "p4"}, ["8", "1"]),
        ("yolov5n", 192, {"p3", "p3_p4", "p4"}, ["1"]),
        ("yolov5n", 193, {"p3_p4", "p4"}, ["1"]),
        ("yolov5n", 385, set(), ["1"]),
        ("yolov5n", 5000, set(), ["1"]),
        ("yolov5n-classic", 105, {"p3", "p3_p4", "p4"}, None),
        ("yolov5n-classic", 106, {"p3_p4", "p4"}, None),
    ],
)
def test_space_keeps_the_level_and_the_bins_that_the_largest_box_needs(name, max_box_side, levels, reg_max):
    spec = SpaceSpec(options="levels, reg_max")
    options = build_space(load_model(name).model, 64, spec, max_box_side=max_box_side).options
    assert {"p3", "p3_p4", "p4"}.intersection(options["levels"]) == levels
    assert options.get("reg_max") == reg_max


def test_excluding_levels_also_excludes_the_bins_that_limit_box_sizes():
    spec = SpaceSpec(options="levels, reg_max", exclude="levels")
    space = build_space(load_model("yolov5n").model, 64, spec, max_box_side=8)
    assert space.options == {"reg_max": ["1"]}


@pytest.mark.parametrize("name", ["yolov5n", "yolo11n"])
def test_no_width_option_raises_a_latency_feature(name):
    space = build_space(load_model(name).model, 64, SpaceSpec(options="width"))
    baseline_features = np.array(space.compute_latency_features(Plan()))
    for choice in space.choices:
        assert (space.compute_latency_features(Plan((choice,))) <= baseline_features).all(), choice


def test_flops_are_counted_at_the_input_shape(tiny):
    square, line_scan = (build_space(tiny.model, 256, input_shape=shape) for shape in (None, (32, 256)))
    assert line_scan.size(Plan()).gflops == pytest.approx(square.size(Plan()).gflops / 8)


@pytest.mark.parametrize("name", ["yolov5n-classic", "yolo11n"])
def test_transfer_from_first_changed_layer_matches_a_full_pass_in_any_order(name):
    teacher = calibrate_batch_norm(load_model(name).with_classes(("a", "b")).model)
    images = torch.rand(2, 3, 64, 64)
    editor = ModelEditor(teacher)
    weight_source = make_weight_source(teacher, image_count=16)
    cache = ActivationCache(teacher, images)
    for plan in map(Plan.parse, ["4=w50", "13=w50", "levels=p3_p4", "levels=p4_p5", "3=w50,13=w75"]):
        full_pass = editor.apply_plan(plan)
        partial_pass = editor.apply_plan(plan)
        first_changed = editor.find_first_changed_layer(plan)
        weight_source.initialize_student(full_pass)
        weight_source.initialize_student(partial_pass, first_changed)
        cached_outputs = cache.get_outputs_before(first_changed)
        assert 0 < sum(output is not None for output in cached_outputs) <= 4
        unpruned, expected, actual = (
            compute_head_outputs(model, images)[0]["boxes"]
            for model in (restrict_to_strides(teacher, partial_pass.stride), full_pass, partial_pass)
        )
        assert torch.equal(compute_head_outputs(partial_pass, images, cached_outputs)[0]["boxes"], actual)
        for output in cached_outputs:
            if output is not None:
                output.zero_()  # as an in-place block may
        assert (actual - expected).norm() < 0.01 * (expected - unpruned).norm()  # a random network magnifies rounding


@pytest.mark.parametrize("name", ["yolov5n-classic", "yolo26n"])
@torch.no_grad()
def test_pruning_coarse_levels_preserves_the_others(name):
    teacher = calibrate_batch_norm(load_model(name).with_classes(("a", "b")).model)
    images = torch.rand(2, 3, 64, 64)
    model = ModelEditor(teacher).apply_plan(Plan.parse("levels=p3_p4_via_p5"))
    with torch.enable_grad():
        make_weight_source(teacher).initialize_student(model)
    pruned, shared, whole = (
        compute_head_outputs(network, images)[0]["boxes"]
        for network in (model, restrict_to_strides(teacher, model.stride), teacher)
    )
    assert pruned.shape[2] == whole.shape[2] * 80 // 84
    torch.testing.assert_close(shared, whole[..., : pruned.shape[2]])
    torch.testing.assert_close(pruned, shared, rtol=0.02, atol=0.02)


@torch.no_grad()
def test_pruning_duplicate_channels_preserves_outputs(teacher):
    """Even where they enter a residual sum and a concatenation."""
    wide = deepcopy(teacher)
    images = torch.rand(2, 3, 64, 64)
    stage = wide.model[4]
    for block in (wide.model[3], stage.cv1, stage.cv2, stage.cv3, stage.m[0].cv1, stage.m[0].cv2):
        for value in (weight for weight in block.state_dict().values() if weight.ndim):
            value[1::2] = value[::2].clone()
    model = ModelEditor(wide).apply_plan(Plan.parse("3=w50,4=w50"))
    with torch.enable_grad():
        make_weight_source(wide, image_count=32).initialize_student(model)
    torch.testing.assert_close(model(images)[0], wide(images)[0], rtol=0.02, atol=0.1)


def test_pruning_a_level_removes_the_layers_that_only_it_needs():
    levels = build_space(load_model("yolov5n").model, 64, SpaceSpec(options="levels")).levels
    assert levels["p4_p5"] == [15, 16, 17, 18, "p3"]
    assert levels["p3_via_p5"] == [*range(18, 24), "p4", "p5"]
    assert levels["p3_p4"] == [*range(7, 12), 21, 22, 23, "p5"]


def test_layer_keeps_its_width_if_its_consumer_is_not_prunable(tiny):
    shapes = ModelEditor(
        build_with_head(tiny, [-1, 1, "DWConv", [64, 3]], [[5], 1, "Detect", ["nc"]])
    ).pruner.layer_shapes
    assert {shape.width for shape in shapes[4].values()} == {64}
    assert {shape.width for shape in shapes[3].values()} == {64, 48, 32, 16}


def test_smaller_images_are_options_only_with_min_imgsz(tiny):
    assert "imgsz" not in build_space(tiny.model, 256, "full").options
    space = build_space(tiny.model, 256, "ghost", min_imgsz=150)
    assert space.options["imgsz"] == ["224", "192", "160"]
    assert space.size(Plan.parse("imgsz=192")).gflops == pytest.approx(build_space(tiny.model, 192).size(Plan()).gflops)
    with pytest.raises(InputError, match="no size below 256"):
        build_space(tiny.model, 256, min_imgsz=250)


def test_choice_at_a_removed_layer_is_rejected():
    with pytest.raises(InputError, match="levels removes 23"):
        inspect("yolov5n", plan="23=w50,levels=p3")


def test_narrowed_stem_has_the_predicted_size(tiny):
    model = ModelSpec(yaml=tiny.spec.yaml | {"width_multiple": 2}, classes=("a",)).build_model()
    plan = Plan.parse("0=w50")
    built = ModelEditor(model).apply_plan(plan).parameters()
    assert build_space(model, 64, "full").size(plan).params == sum(parameter.numel() for parameter in built)


def test_level_options_need_no_more_padding_than_ultralytics_adds(tiny):
    down = [-1, 1, "Conv", [16, 3, 2]]
    up = [-1, 1, "nn.Upsample", [None, 2, "nearest"]]
    model = build_with_head(tiny, down, down, up, [[-1, 5], 1, "Concat", [1]], [[8, 6], 1, "Detect", ["nc"]])
    assert list(ModelEditor(model).pruner.level_options) == ["p5"]  # and not p5_via_p6


def test_model_with_yolov9_bottlenecks_can_be_pruned(tiny):
    teacher = calibrate_batch_norm(
        build_with_head(tiny, [-1, 1, "RepNCSPELAN4", [32, 32, 16, 1]], [[5], 1, "Detect", ["nc"]])
    )
    model = ModelEditor(teacher).apply_plan(Plan.parse("reg_max=8"))
    images = torch.rand(2, 3, 64, 64)
    make_weight_source(teacher).initialize_student(model)
    torch.testing.assert_close(
        *(compute_head_outputs(network, images)[0]["scores"] for network in (model, teacher)), rtol=0.01, atol=0.01
    )


@pytest.mark.parametrize("name", ["yolov5n", "yolo26n"])
def test_head_with_four_predictions_has_a_label_loss(name):
    model = ModelEditor(load_model(name).model).apply_plan(Plan.parse("levels=p5"))
    batch = make_batch(2)
    assert get_task(model).create_label_loss(model)(compute_head_outputs(model, batch.images), batch) > 0


def test_pruned_model_reloads_after_ultralytics_rebuilds_its_head(tiny, tmp_path):
    pruned = build_with_narrowed_head(tiny)
    rebuilt = DetectionModel(pruned.yaml, verbose=False)  # as its trainer does
    rebuilt.load(pruned, verbose=False)
    loaded = load_model(str(save_checkpoint(rebuilt, tmp_path / "last.pt"))).model
    assert (pruned.yaml["head_widths"], loaded.yaml["head_widths"]) == ([[16, 16]], [[64, 16]])
    torch.testing.assert_close(loaded.state_dict(), rebuilt.state_dict())


def test_weight_source_is_freed_without_garbage_collection(tiny):
    reference = weakref.ref(make_weight_source(deepcopy(tiny.model)))
    assert reference() is None
