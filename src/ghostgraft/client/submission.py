"""Converts a config into a submission and the files to upload. Every check runs before any upload."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from ghostgraft.dashboard.server.schemas import ClusterPath, ModelName, Submission, UploadedFile, UploadedModel
from ghostgraft.errors import InputError
from ghostgraft.orchestrator.config.schema import LOCAL_SETTINGS, Config
from ghostgraft.orchestrator.progress import Watcher
from ghostgraft.paths import expand_user
from ghostgraft.search_spaces.checkpoints.file_format import check_checkpoint_format
from ghostgraft.search_spaces.model_names import validate_model_name
from ghostgraft.workers.uploads.blob_store import compute_file_digest
from ghostgraft.yaml_io import read_yaml

FilesByDigest = dict[str, Path]

_CLUSTER_PREFIX = "cluster:"
_SCALE_IN_FILE_NAME = re.compile(r"yolo(?:e-)?v?\d+([nsmlx])")  # the pattern that ultralytics uses


@contextmanager
def prepare_submission(
    config: Config, name: str | None, watcher: Watcher
) -> Iterator[tuple[Submission, FilesByDigest]]:
    """Yield the submission and the files that it references. One of them, the bundle, is deleted on exit.

    Args:
        config: The run's settings. Only those that the user has set are sent.
        name: The run's name, or None for the server to choose one.
        watcher: Receives the data set's notes.
    """
    settings = config.model_dump(mode="json", exclude_unset=True, exclude={"data", "model", "out"})
    for setting in LOCAL_SETTINGS:
        if settings.pop(setting, None):
            raise InputError(f"A server does not take the setting {setting}.")
    files: FilesByDigest = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        bundle_path = Path(temporary_directory, "bundle")
        model = _parse_cluster_path(Path(config.model)) or _prepare_model(config.model, files)
        data = _parse_cluster_path(config.data) or _prepare_data(config.data, bundle_path, files, watcher)
        yield Submission(data=data, model=model, settings=settings, name=name), files


def _parse_cluster_path(path: Path) -> ClusterPath | None:
    """The config has resolved `cluster:/data` against the working directory, so the prefix is an inner component."""
    if _CLUSTER_PREFIX not in path.parts:
        return None
    remote_parts = path.parts[path.parts.index(_CLUSTER_PREFIX) + 1 :]
    return ClusterPath(path=str(PurePosixPath("/", *remote_parts)))


def _prepare_model(model: str, files: FilesByDigest) -> UploadedModel | ModelName:
    """Validate the model, and add it to `files` if it is a local file."""
    path = expand_user(model)
    suffix = path.suffix.lower()
    if not path.is_file() or suffix not in (".pt", ".yaml", ".yml"):
        return ModelName(name=validate_model_name(model))
    if suffix == ".pt":
        check_checkpoint_format(path)
        fields = {"kind": "pt"}
    else:
        read_yaml(path, typed=True)
        scale_match = _SCALE_IN_FILE_NAME.search(path.stem)
        fields = {"kind": "yaml", "scale": scale_match[1] if scale_match else ""}
    return UploadedModel.model_validate({"digest": _add_file(path, files), **fields})


def _prepare_data(data_path: Path, bundle_path: Path, files: FilesByDigest, watcher: Watcher) -> UploadedFile:
    """Read the data set, write its bundle to `bundle_path`, and add that and the images to `files`."""
    # These import NumPy and Pillow, which the other client commands do not need.
    from ghostgraft.workers.data import read_dataset
    from ghostgraft.workers.uploads.bundle import write_bundle

    dataset = read_dataset(data_path)
    for note in dataset.notes:
        watcher.say(note)
    files.update((sample.digest, sample.path) for sample in dataset.samples)
    write_bundle(dataset, bundle_path)
    return UploadedFile(digest=_add_file(bundle_path, files))


def _add_file(path: Path, files: FilesByDigest) -> str:
    digest = compute_file_digest(path)
    files[digest] = path
    return digest
