"""Training, distillation and anchor fitting with the anchor head."""

from copy import deepcopy
from pathlib import Path

import pytest
import torch
from helpers import run_job

from ghostgraft.search_spaces.model.builder import ModelSpec
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.workers.context import WorkerSetup
from ghostgraft.workers.jobs import Distill, EvaluateTest, FitBlock, Train
from ghostgraft.workers.tasks.anchor_fitting import fit_anchors
from ghostgraft.workers.tasks.anchor_loss import assign_labels, compute_size_ratios
from ghostgraft.workers.tasks.batches import Batch
from ghostgraft.workers.tasks.head_outputs import compute_head_outputs
from ghostgraft.workers.tasks.registry import get_task
from ghostgraft.workers.weights import deserialize_weights, serialize_weights
from ghostgraft.workers.worker import Worker

TEACHER = (Path("teacher"),)
MIXED_PLAN = Plan.parse("2=ghost,3=ghostv2,4=ghostv2,7=dcn")
OVERSIZED_ANCHORS = [[100, 100, 150, 200, 300, 300]]


@pytest.fixture(scope="module")
def model_spec(tiny):
    yaml = deepcopy(tiny.spec.yaml) | {"anchors": OVERSIZED_ANCHORS}
    yaml["head"][-1][3] = ["nc", "anchors"]
    return ModelSpec(yaml=yaml, classes=tiny.spec.classes)


@pytest.fixture(scope="module")
def worker(model_spec, splits):
    use_gpu = torch.cuda.is_available()
    return Worker(WorkerSetup(model_spec, splits, batch_size=8, seed=0, thread_count=1, use_gpu=use_gpu))


@pytest.fixture(scope="module")
def trained(worker):
    return run_job(worker, Train(name="", plan=Plan(), steps=900, completed_steps=0, total_steps=900))


def test_training_fits_the_anchors_and_learns(trained):
    assert deserialize_weights(trained.artifact)["model.9.sizes"].max() < 30
    assert trained.map50 > 0.5


def test_training_in_two_jobs_keeps_the_anchors_and_equals_training_in_one(worker):
    def train_model(steps, completed_steps, *weight_files):
        job = Train(name="", plan=MIXED_PLAN, steps=steps, completed_steps=completed_steps, total_steps=4)
        return run_job(worker, job, weight_files)

    expected = train_model(4, 0)
    actual = train_model(2, 2, train_model(2, 0).artifact)
    tolerance = 0 if expected.device.startswith("cpu") else 0.02
    torch.testing.assert_close(
        deserialize_weights(actual.artifact), deserialize_weights(expected.artifact), rtol=tolerance, atol=tolerance
    )


def test_mixed_blocks_are_fitted_and_distilled(worker, trained):
    teacher_file = trained.artifact
    jobs = [FitBlock(name="", plan=Plan((choice,)), weights=TEACHER, steps=50) for choice in MIXED_PLAN]
    block_files = [run_job(worker, job, [teacher_file]).artifact for job in jobs]
    job = Distill(name="", plan=Plan.parse("7=dcn"), weights=TEACHER)
    exact_copy = run_job(worker, job, [teacher_file, block_files[-1]])
    assert exact_copy.map50_95 == pytest.approx(trained.map50_95, abs=1e-3)

    adapter = deserialize_weights(*block_files)["model.3.map.weight"]
    degraded_files = [teacher_file, *block_files, serialize_weights({"model.3.map.weight": 0.4 * adapter})]
    before = run_job(worker, Distill(name="", plan=MIXED_PLAN, weights=TEACHER), degraded_files)
    after = run_job(worker, Distill(name="", plan=MIXED_PLAN, weights=TEACHER, steps=80), degraded_files)
    assert after.map50 > max(before.map50 + 0.1, 0.7 * trained.map50)
    assert deserialize_weights(after.artifact)["model.7.block.m.0.cv2.conv.steer.weight"].any()
    tested = run_job(worker, EvaluateTest(name="", plan=MIXED_PLAN), [teacher_file, after.artifact])
    assert tested.map50 == pytest.approx(after.map50, abs=0.2)


def test_batch_without_objects_only_lowers_objectness(model_spec):
    model = model_spec.build_model()
    padding = torch.zeros(32, dtype=torch.long)
    batch = Batch(images=torch.rand(2, 3, 64, 64), image_indices=padding, boxes=torch.zeros(32, 4), classes=padding)
    get_task(model).create_label_loss(model)(compute_head_outputs(model, batch.images), batch).backward()
    assert (model.model[-1].m[0].bias.grad.view(3, -1) > 0).tolist() == [[column == 4 for column in range(9)]] * 3


@pytest.mark.parametrize("single_class_score", [False, True])
def test_single_class_score_is_distilled_if_the_confidence_depends_on_it(model_spec, single_class_score):
    yaml = model_spec.yaml | {"single_class_score": single_class_score}
    model = ModelSpec(yaml=yaml, classes=("defect",)).build_model()
    with torch.no_grad():
        [teacher_outputs] = compute_head_outputs(model, torch.rand(1, 3, 64, 64))
    scores = (teacher_outputs["scores"] - 2).requires_grad_()
    loss = get_task(model).compute_distillation_loss(teacher_outputs | {"scores": scores}, teacher_outputs)
    assert loss.requires_grad == single_class_score
    if single_class_score:
        [gradient] = torch.autograd.grad(loss, scores)
        assert (gradient < 0).all()  # towards the teacher's scores


@pytest.mark.parametrize(
    ("centre", "expected_cells"),
    [
        ((10, 22), {(1, 2), (0, 2), (1, 3)}),
        ((12, 9), {(1, 1), (1, 0)}),
        ((1, 31), {(0, 3)}),
        ((40, 32), {(4, 3)}),
    ],
)
def test_label_is_assigned_to_the_anchors_and_cells_that_can_predict_it(centre, expected_cells):
    anchors = torch.tensor([[2.0, 10], [10, 10], [10, 40]])  # the first is too narrow, and the last too tall
    label_boxes = torch.tensor([[*centre, 10.0, 10.0]])
    indices, _, is_assigned = assign_labels(label_boxes, anchors, stride=8, row_count=4, column_count=5)
    assert sorted(indices[is_assigned].tolist()) == sorted(20 + 5 * y + x for x, y in expected_cells)


def test_anchors_are_kept_if_their_recall_is_high_and_else_refitted_by_size():
    anchors = torch.tensor([[[10.0, 10]], [[40, 40]], [[160, 160]]])
    jitter = 1 + 0.05 * torch.randn(300, 2)
    assert fit_anchors(anchors, 30 * jitter) is anchors
    box_sizes = torch.tensor([[400.0, 20], [3, 60], [200, 4]]).repeat(100, 1) * jitter
    fitted = fit_anchors(anchors, box_sizes)
    torch.testing.assert_close(fitted[:, 0], torch.tensor([[3.0, 60], [200, 4], [400, 20]]), rtol=0.1, atol=0)
    one_box = torch.tensor([[500.0, 3]])
    assert compute_size_ratios(one_box, fit_anchors(anchors, one_box)[:, 0]).min() < 1.1
