"""A run's directory may come from someone else, and its report may be sent to someone else."""

import json
import shutil
from pathlib import Path

import pytest
from simulation import TablePool, simulate_run

from ghostgraft import InputError, Watcher, export, predict, resume, show, trust
from ghostgraft.dashboard.pages.report_html import render_report
from ghostgraft.orchestrator.storage.run import open_run

FORMAT_2 = Path(__file__).parents[2] / "stored" / "format-2"
EXAMPLE_BLOCK = Path(__file__).parents[3] / "examples" / "separable.py"


def copy_run(directory, **manifest_changes):
    """Copy the stored run, and update the named sections of its run.json."""
    run_path = shutil.copytree(FORMAT_2 / "run", directory / "run")
    manifest = json.loads((run_path / "run.json").read_text())
    for section, changes in manifest_changes.items():
        manifest[section] |= changes
    (run_path / "run.json").write_text(json.dumps(manifest))
    return run_path


def resume_with_second_round(run_path, **settings):
    return resume(run_path, rounds=2, data=FORMAT_2 / "data", watcher=Watcher(), **settings)


def test_stored_code_is_executed_only_after_it_is_trusted(tmp_path):
    marker = tmp_path / "executed"
    run_path = copy_run(
        tmp_path, blueprint={"block": f"{EXAMPLE_BLOCK.read_text()}\nopen({str(marker)!r}, 'w').close()"}
    )
    for use_run in (
        lambda: export(run_path, tmp_path / "model.pt"),
        lambda: predict(run_path, FORMAT_2 / "data" / "images" / "val", tmp_path / "predictions", watcher=Watcher()),
        lambda: resume_with_second_round(run_path),
    ):
        with pytest.raises(InputError, match="ghostgraft trust"):
            use_run()
    assert show(run_path).state == "finished"
    assert not marker.exists()
    trust(run_path)
    assert export(run_path, tmp_path / "model.pt").exists()
    assert marker.exists()


def test_stored_cluster_is_joined_only_if_the_user_gives_its_address(tmp_path):
    run_path = copy_run(tmp_path, config={"address": "127.0.0.1:1"})
    with pytest.raises(InputError, match="give --address local"):
        resume_with_second_round(run_path)
    with pytest.raises(InputError, match="Cannot join"):
        resume_with_second_round(run_path, address="127.0.0.1:1")


def test_resume_without_the_target_node_leaves_the_run_finished(tmp_path):
    run_path = copy_run(tmp_path, config={"address": "127.0.0.1:2", "objective": "latency", "target": "line-pc"})
    with pytest.raises(InputError, match="No node has the label"):
        resume_with_second_round(run_path, address="local")
    assert open_run(run_path).state == "finished"


@pytest.mark.parametrize("file_name", ["/etc/hostname", "../run.json"])
def test_artifact_outside_the_weights_directory_is_refused(file_name):
    with pytest.raises(InputError, match="outside"):
        open_run(FORMAT_2 / "run").get_weights_path(file_name)


@pytest.mark.parametrize(("teacher", "expects_warning"), [("given", True), ("trained", False)])
def test_summary_warns_if_a_given_model_may_have_seen_the_images(tmp_path, teacher, expects_warning):
    run = simulate_run(tmp_path / "run", TablePool({1: 0}))
    note = "With no validation or test split, the training images were divided: 8 to train"
    data = run.manifest.data.model_copy(update={"notes": (note,)})
    manifest = run.manifest.model_copy(update={"format_version": 3, "teacher": teacher, "data": data})
    run.directory.manifest_file.write_text(manifest.model_dump_json(exclude={"data": {"has_held_out_split"}}))
    assert ("images that it has seen" in (show(run.path).warning or "")) == expects_warning


def test_report_names_no_directory_or_host(tmp_path):
    notes = ["C:/Users/alice/set is images/train", "No file '/home/alice/my set/a.jpg'", "http://alice, ip=alice"]
    run_path = copy_run(tmp_path, data={"notes": notes})
    report = render_report(open_run(run_path), show(run_path))
    assert "is images/train" in report
    assert "alice" not in report.replace("aliceblue", "")
