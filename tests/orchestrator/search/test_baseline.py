import pytest
from simulation import TablePool, simulate_run

from ghostgraft import InputError, show
from ghostgraft.orchestrator.search.baseline import check_baseline
from ghostgraft.workers.data.core.box_sizes import BoxSizes

COSTS = {1: 0, 2: 0.1}
TINY_BOXES = BoxSizes(imgsz=640, median_side=1.4, original_median_side=12, tiny_share=1, recommended_imgsz=3680)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return simulate_run(tmp_path_factory.mktemp("run"), TablePool(COSTS), rounds=1).manifest


def test_search_stops_after_a_weak_baseline_and_can_resume_with_a_lower_minimum(tmp_path):
    pool = TablePool(COSTS)
    with pytest.raises(InputError, match=r"mAP50 is 0\.500, below min_baseline_map50=0\.6.*epochs=40 gave 400 steps"):
        simulate_run(tmp_path, pool, min_baseline_map50=0.6)
    assert not any(job.plan for job in pool.jobs)
    assert (show(tmp_path).state, show(tmp_path).model) == ("failed", None)
    assert simulate_run(tmp_path, TablePool(COSTS), min_baseline_map50=0.5).state == "finished"


@pytest.mark.parametrize(
    ("box_sizes", "checkpoint_imgsz", "cause"),
    [
        (TINY_BOXES, 640, r"boxes are too small.*1\.4 px.*tiles"),
        (None, 640, "imgsz=64: the model was trained at 640"),
        (None, 64, "trained on other images.*--fine-tune"),
    ],
)
def test_likely_cause_is_named(manifest, box_sizes, checkpoint_imgsz, cause):
    data = manifest.data.model_copy(update={"box_sizes": box_sizes})
    manifest = manifest.model_copy(update={"teacher": "given", "data": data, "checkpoint_imgsz": checkpoint_imgsz})
    check_baseline(manifest, 0.05)
    with pytest.raises(InputError, match=cause):
        check_baseline(manifest, 0.049)
