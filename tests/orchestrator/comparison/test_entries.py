from dataclasses import replace

import torch
from helpers import IMGSZ, calibrate_batch_norm

from ghostgraft.orchestrator.comparison.entries import build_entries
from ghostgraft.orchestrator.config.loading import load_config
from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.transforms.editor import ModelEditor
from ghostgraft.search_spaces.transforms.space_builder import build_space
from ghostgraft.workers.weights import deserialize_weights


def test_weights_of_a_model_initialize_its_plans_and_no_other_model(tiny):
    baseline = replace(tiny, model=calibrate_batch_norm(tiny.spec.build_model()), has_weights=True)
    settings = {"data": "data", "out": "run", "task": "compare", "model": ["best.pt", "yolov8n"], "plan": "7=dcn"}
    space = build_space(baseline.model, IMGSZ, "full")
    entries, files = build_entries(load_config(settings), baseline, space, [load_model("yolov8n")], (IMGSZ, IMGSZ))
    baseline_entry, dcn_entry, other_entry = entries
    assert [entry.name for entry in entries] == ["best.pt", "best.pt with dcn at 7", "yolov8n"]
    assert other_entry.initial_weights is None
    assert baseline_entry.size.params < dcn_entry.size.params < other_entry.size.params
    weights = deserialize_weights(files[f"weights/{dcn_entry.initial_weights}"])
    initial_model = ModelEditor(baseline.model).restore_model(Plan.parse(dcn_entry.plan), weights)
    image = torch.rand(1, 3, IMGSZ, IMGSZ)
    torch.testing.assert_close(initial_model(image)[0], baseline.model(image)[0], rtol=1e-3, atol=1e-3)
