"""`finetune` on real runs in this process."""

import json
import shutil

import pytest
from in_process import InProcessPool, invoke_cli
from PIL import Image, ImageOps

import ghostgraft
from ghostgraft import InputError, Watcher
from ghostgraft.orchestrator.storage.run import open_run
from ghostgraft.workers.training import trainer

pytestmark = [pytest.mark.usefixtures("without_ray"), pytest.mark.xdist_group("delivered_search")]

SETTINGS = {"gpus_per_trial": 0, "watcher": Watcher()}


@pytest.fixture
def source(delivered_search, tmp_path):
    return shutil.copytree(delivered_search, tmp_path / "source")


@pytest.fixture
def new_data(rings, tmp_path):
    return shutil.copytree(rings.parent, tmp_path / "new")


def test_a_pruned_model_recovers_on_shifted_images_in_a_run_that_stands_alone(source, new_data, tmp_path, monkeypatch):
    for path in new_data.glob("**/images/**/*.*"):
        with Image.open(path) as image:
            ImageOps.invert(image).resize((64, 48)).save(path)
    start = ghostgraft.select(source, point=len(ghostgraft.show(source).front), watcher=Watcher())
    out = tmp_path / "tuned"
    run_jobs = InProcessPool.run_jobs

    def interrupt_last_interval(pool, jobs):
        if any(getattr(job, "completed_steps", 0) for job in jobs):
            raise KeyboardInterrupt
        return run_jobs(pool, jobs)

    with monkeypatch.context() as patch:
        patch.setattr(InProcessPool, "run_jobs", interrupt_last_interval)
        invoke_cli("finetune", source, "--data", new_data, "--out", out, "--epochs", 20, exit_code=1)
    shutil.rmtree(source)
    assert "interrupted" in invoke_cli("show", out).stdout.lower()
    summary = ghostgraft.resume(out, watcher=Watcher())

    assert (summary.verdict, summary.reason) == ("pass", "the fine-tuned model is delivered")
    assert summary.test.difference > 0.05
    assert summary.best.params == start.best.params
    fields = {"runtime", "precision", "input_shape"}
    assert summary.deployment.model_dump(include=fields) == start.deployment.model_dump(include=fields)
    exported = ghostgraft.export(out, tmp_path / "tuned.onnx", format="onnx", watcher=Watcher())
    assert exported.read_bytes() == summary.deployment.path.read_bytes()
    invoke_cli("show", out)
    invoke_cli("predict", out, next(new_data.glob("**/images/**/*.*")), "--out", tmp_path / "predictions")
    with pytest.raises(InputError, match="is a fine-tuning"):
        ghostgraft.select(out, max_drop=2)

    monkeypatch.setattr(trainer, "_LEARNING_RATE", 0.5)
    result = invoke_cli("finetune", out, "--data", new_data, "--out", tmp_path / "diverged", "--epochs", 1, "--json")
    diverged = json.loads(result.stdout)
    assert diverged["reason"].startswith("the starting model is delivered")
    assert ghostgraft.show(tmp_path / "diverged").deployment.path.read_bytes() == exported.read_bytes()
    assert open_run(tmp_path / "diverged").result.best == open_run(tmp_path / "diverged").baseline.name


def test_unsuitable_inputs_are_rejected_before_a_run_is_created(source, new_data, tmp_path):
    out = tmp_path / "tuned"

    def check_rejected(expected_message, **settings):
        with pytest.raises(InputError, match=expected_message):
            ghostgraft.finetune(source, **{"data": new_data, "out": out, **SETTINGS, **settings})
        assert not out.exists()

    check_rejected("does not take 'precision'", precision="int8")
    check_rejected("data .* is required", data=None)
    check_rejected("already holds a run", out=source)

    data_yaml = new_data / "data.yaml"
    original_yaml = data_yaml.read_text()
    data_yaml.write_text(original_yaml.replace(open_run(source).manifest.classes[0], "dent"))
    check_rejected("classes that the model lacks: 'dent'")

    data_yaml.write_text("\n".join(line for line in original_yaml.splitlines() if not line.startswith(("val", "test"))))
    for path in [*new_data.glob("**/val"), *new_data.glob("**/test")]:
        shutil.rmtree(path)
    check_rejected("no validation images")

    (source / "result.json").unlink()
    check_rejected("has delivered no model yet")
