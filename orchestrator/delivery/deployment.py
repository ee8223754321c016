"""The verified file in a run's directory."""

import hashlib
from pathlib import Path

from ghostgraft.orchestrator.storage.delivery import DEPLOYMENT_DIRECTORY, Deployment, VerifiedFile
from ghostgraft.orchestrator.storage.manifest import RunResult
from ghostgraft.orchestrator.storage.records import AuxiliaryJobRecord
from ghostgraft.orchestrator.storage.run import SearchRun
from ghostgraft.workers.inference.model_file import ModelFile


def read_model_file(run: SearchRun, file: VerifiedFile) -> ModelFile:
    """Return the content of `file`, one of the verified files of `run`."""
    return ModelFile.from_bytes(run.get_weights_path(file.artifact).read_bytes())


def describe_deployment(run: SearchRun, file: VerifiedFile, timing_record: AuxiliaryJobRecord) -> Deployment:
    """Return the deployment of `file`, a verified file of `run` that the job of `timing_record` timed.

    Each file has a path of its own, so the previous result's file stays intact until the new result is stored.
    """
    model_file = read_model_file(run, file)
    digest = hashlib.blake2b(file.name.encode(), digest_size=3).hexdigest()
    return Deployment(
        path=Path(DEPLOYMENT_DIRECTORY, f"best-{file.precision}-{digest}{model_file.suffix}"),
        runtime=run.manifest.config.runtime,
        precision=file.precision,
        input_shape=model_file.input_shape,
        threads=timing_record.threads,
        host=timing_record.host or timing_record.worker,
    )


def write_deployment(run: SearchRun, result: RunResult, output_directory: Path) -> None:
    """Write the verified file of `result`, a new result of `run`, at its relative path in `output_directory`."""
    assert result.delivery
    read_model_file(run, result.delivery.best_file).write_to(output_directory / result.delivery.deployment.path)
