import gc
import pickle
from copy import deepcopy

import pytest
import torch
from helpers import IMGSZ, TINY_YAML, build_once, run_job, save_checkpoint
from hypothesis import settings

from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.workers.context import WorkerSetup
from ghostgraft.workers.data import read_dataset, write_rings
from ghostgraft.workers.data.pixel_store import load_splits
from ghostgraft.workers.device import detect_device
from ghostgraft.workers.jobs import Train
from ghostgraft.workers.weights import deserialize_weights, serialize_weights
from ghostgraft.workers.worker import Worker

TEACHER_STEPS = 900
# Session fixtures that are too slow to set up in each xdist process.
GROUPED_FIXTURES = ("finished_search",)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # threads that wait for each other are very slow while other tests use the cores


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Put the tests of one slow fixture, or else of one file, into one xdist group, unless they have a group."""
    for item in items:
        if item.get_closest_marker("xdist_group"):
            continue
        file_group = f"{item.path.parent.name}-{item.path.stem}"
        group = next((name for name in GROUPED_FIXTURES if name in item.fixturenames), file_group)
        item.add_marker(pytest.mark.xdist_group(group))
    gc.freeze()  # the imported modules, which are slow to scan for garbage
    config.add_cleanup(gc.unfreeze)  # Triton reports its frozen objects as leaks at exit


@pytest.fixture(autouse=True, scope="session")
def _isolate_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GHOSTGRAFT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path_factory.mktemp("ray") / "token"))
        patch.delenv("GHOSTGRAFT_SERVER", raising=False)
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each subprocess would compile the project again
        yield


@pytest.fixture(autouse=True)
def _reset_torch():
    torch.manual_seed(0)
    yield
    torch.set_num_threads(1)  # stock ultralytics raises it


@pytest.fixture(scope="session")
def rings(tmp_path_factory):
    """The path of a synthetic data set with four classes."""

    def write_dataset(directory):
        write_rings(directory, train=160, val=40, test=40, size=IMGSZ, seed=0)

    return build_once(tmp_path_factory, "rings", write_dataset) / "data.yaml"


@pytest.fixture(scope="session")
def splits(rings):
    return load_splits(read_dataset(rings), IMGSZ, 8)


@pytest.fixture(scope="session")
def tiny(rings):
    """The tiny model with the classes of `rings`, and random weights."""
    torch.manual_seed(0)
    return load_model(str(TINY_YAML)).with_classes(read_dataset(rings).classes)


@pytest.fixture(scope="session")
def teacher_result(tiny, splits, tmp_path_factory):
    """The result of the job that trains the tiny model, on the detected device."""

    def train_teacher(directory):
        worker = Worker(WorkerSetup(tiny.spec, splits, batch_size=16, seed=0, thread_count=1, use_gpu=True))
        job = Train(name="teacher", plan=Plan(), steps=TEACHER_STEPS, completed_steps=0, total_steps=TEACHER_STEPS)
        result = run_job(worker, job, [serialize_weights(tiny.model.state_dict())])
        (directory / "result.pickle").write_bytes(pickle.dumps(result))

    return pickle.loads((build_once(tmp_path_factory, "teacher", train_teacher) / "result.pickle").read_bytes())


@pytest.fixture(scope="session")
def teacher(tiny, teacher_result):
    """The tiny model, trained until it detects most defects. Tests must not modify it."""
    model = deepcopy(tiny.model).eval()
    detect_device(use_gpu=False).move_module(model)
    model.load_state_dict(deserialize_weights(teacher_result.artifact))
    return model


@pytest.fixture(scope="session")
def teacher_pt(teacher, tmp_path_factory):
    """The path of `teacher` as a checkpoint of `YOLO.train`."""

    def save_teacher(directory):
        save_checkpoint(deepcopy(teacher).half(), directory / "best.pt", imgsz=IMGSZ, epochs=50)

    return build_once(tmp_path_factory, "teacher-pt", save_teacher) / "best.pt"
