"""What a server was asked to run. It is stored in the run's directory, so the queue survives a server restart."""

import json
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from ghostgraft.atomic_write import write_atomically
from ghostgraft.orchestrator.config.schema import Config
from ghostgraft.orchestrator.storage.migrations import migrate_request
from ghostgraft.orchestrator.storage.run_directory import RunDirectory


class RunRequest(BaseModel):
    """The content of .request.json. The aliases are the stored keys."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    config: Config
    # Where the data set may be. Empty, and so unrestricted, for a run that was not submitted.
    allowed_directories: Annotated[tuple[Path, ...], Field(alias="within")]
    queued_at: Annotated[float, Field(alias="queued")]  # Unix time


def read_request(directory: RunDirectory) -> RunRequest:
    """Read the request in `directory`, which an older release may have written.

    Raises:
        OSError: The file cannot be read.
        ValueError: It is damaged.
    """
    fields = json.loads(directory.request_file.read_bytes())
    try:
        migrated = migrate_request(fields)
    except (KeyError, TypeError) as error:
        raise ValueError(f"{directory.request_file} holds no config") from error
    return RunRequest.model_validate(migrated)


def write_request(directory: RunDirectory, request: RunRequest) -> None:
    """Atomically write `request` as the .request.json of `directory`."""
    write_atomically(directory.request_file, request.model_dump_json().encode())
