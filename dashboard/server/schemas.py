"""The request and response bodies that the client and the server share."""

from importlib.metadata import version
from typing import Annotated, Literal

from pydantic import BaseModel, Field, JsonValue

from ghostgraft.workers.uploads.blob_store import Digest

VERSION = version("ghostgraft")
VERSION_HEADER = "ghostgraft-version"
RUN_NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$"

Settings = Annotated[dict[str, JsonValue], Field(max_length=100, description="As in a search's YAML file.")]


class UploadedFile(BaseModel, extra="forbid"):
    digest: Digest


class UploadedModel(UploadedFile):
    kind: Literal["pt", "yaml"]
    scale: Literal["", "n", "s", "m", "l", "x"] = ""  # from the name of a YAML file


class ClusterPath(BaseModel, extra="forbid"):
    path: str = Field(max_length=4096, description="Under a directory that the server allows with --allow.")


class ModelName(BaseModel, extra="forbid"):
    name: str = Field(max_length=100, description="An architecture, or its official weights.")


class Submission(BaseModel, extra="forbid"):
    data: UploadedFile | ClusterPath
    model: UploadedModel | ClusterPath | ModelName
    settings: Settings = {}
    name: str | None = Field(None, pattern=RUN_NAME_PATTERN, description="Default: run-1, run-2 and so on.")


class SubmissionResponse(BaseModel):
    run: str


class LogPage(BaseModel):
    text: str
    offset: int = Field(description="The byte offset of the next page.")
    going: bool = Field(description="Whether the run may still append to its log.")


class RunFile(BaseModel, frozen=True):
    path: str
    size: int
    changed: int = Field(description="The modification time, in nanoseconds since the epoch.")


class ErrorResponse(BaseModel):
    detail: str


def describe_version_mismatch(client_version: str, server_version: str) -> str | None:
    """Return an error message, or None if `client_version` and `server_version` agree in major and minor version."""
    if client_version.split(".")[:2] == server_version.split(".")[:2]:
        return None
    return f"This is ghostgraft {client_version}, and the server runs {server_version}. Install the server's version."
