"""A client for Ray's Jobs REST API. It replaces Ray's own, since importing Ray would double a server's memory."""

import shlex
from collections.abc import Sequence
from typing import Any

import httpx

from ghostgraft.errors import SearchError

_ACTIVE_STATUSES = ("PENDING", "RUNNING")


class ClusterUnreachable(SearchError):
    """The Jobs API does not respond, or rejects the token."""


class RayJobsClient:
    """Every method raises ClusterUnreachable if its request fails.

    Args:
        url: The base URL of the head's Jobs API, such as http://127.0.0.1:8265.
        token: Ray's authentication token.
    """

    def __init__(self, url: str, token: str) -> None:
        self.url = url
        headers = {"Authorization": f"Bearer {token}"}
        self._http = httpx.Client(base_url=f"{url}/api/", headers=headers, timeout=30, trust_env=False)

    def check_connection(self) -> None:
        self._send_request("GET", "version")

    def submit_job(self, job_id: str, command: Sequence[str]) -> None:
        """Run `command` on the head, with `job_id` as its submission ID."""
        self._send_request("POST", "jobs/", json={"submission_id": job_id, "entrypoint": shlex.join(command)})

    def is_job_active(self, job_id: str) -> bool:
        return self._get_job(job_id).get("status") in _ACTIVE_STATUSES

    def get_failure_message(self, job_id: str) -> str | None:
        """Return Ray's error message, which ends with the job's last output, or None unless the job has failed."""
        job = self._get_job(job_id)
        return job["message"] if job.get("status") == "FAILED" else None

    def stop_job(self, job_id: str) -> None:
        """Request that Ray stop the job `job_id`. An unknown `job_id` is not an error."""
        self._send_request("POST", f"jobs/{job_id}/stop", allow_missing=True)

    def _get_job(self, job_id: str) -> dict[str, Any]:
        return self._send_request("GET", f"jobs/{job_id}", allow_missing=True)

    def _send_request(self, method: str, path: str, *, allow_missing: bool = False, **options: Any) -> dict[str, Any]:
        """With `allow_missing`, a 404 gives an empty result: a restarted head has no record of earlier jobs."""
        try:
            response = self._http.request(method, path, **options)
            if response.status_code in (401, 403):
                raise ClusterUnreachable(f"Waiting for Ray at {self.url}, which rejects the server's RAY_AUTH_TOKEN.")
            if response.status_code == 404 and allow_missing:
                return {}
            return response.raise_for_status().json()
        except (httpx.HTTPError, ValueError) as error:
            raise ClusterUnreachable(f"Waiting for Ray at {self.url}, which does not respond.") from error
