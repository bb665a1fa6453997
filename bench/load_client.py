"""A load-test client, with one method for each valid or faulty scenario."""

import json
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from http.client import HTTPResponse
from typing import Any

import httpx2 as httpx
import numpy as np
from numpy.typing import NDArray

from fidelity import compute_psnr, decode_webp

_TIMEOUT_SECONDS, _POLL_SECONDS = 600, 0.1
_INVALID_FIELDS: list[dict[str, Any]] = [
    {"size": "60x64"},
    {"scene": "{"},
    {"prompt": "a ball " * 50},
    {"num_frames": 10**6},
]


@dataclass(frozen=True)
class RequestCase:
    fields: dict[str, Any]
    files: dict[str, bytes]
    expected_frames: NDArray[np.uint8]  # generated through the Python API, unbatched


@cache
def create_oversized_scene() -> bytes:
    """5 MiB of unknown fields, which are the most expensive content to validate."""
    return json.dumps({f"k{index}": 0 for index in range(400_000)}).encode()


@contextmanager
def send_raw_request(request: httpx.Request, body_fraction: float = 1) -> Iterator[socket.socket]:
    """Send the headers and the start of the body, and disconnect after the block."""
    lines = [f"{request.method} {request.url.path} HTTP/1.1"]
    lines += [f"{name}: {value}" for name, value in request.headers.items()]
    head, body = "\r\n".join([*lines, "", ""]).encode(), request.read()
    address = request.url.host, request.url.port or 80
    with socket.create_connection(address, _TIMEOUT_SECONDS) as connection:
        connection.sendall(head + body[: round(body_fraction * len(body))])
        yield connection


def read_status(connection: socket.socket) -> int:
    with HTTPResponse(connection) as response:
        response.begin()
        response.read()
        return response.status


class LoadClient:
    """Each scenario asserts on the responses, and returns the PSNR of any video it receives."""

    def __init__(self, client: httpx.Client, case: RequestCase, index: int) -> None:
        self._client, self._case, self._index = client, case, index
        self.rejection_count = 0

    def poll_job(self) -> float:
        return self._compute_psnr(self._client.get(self._wait_for_content_path()))

    def request_sync(self) -> float:
        return self._compute_psnr(self._post("/v1/videos/sync"))

    def drop_download(self) -> float:
        path = self._wait_for_content_path()
        self._send_and_disconnect(self._client.build_request("GET", path))
        return self._compute_psnr(self._client.get(path))

    def drop_upload(self) -> None:
        self._send_and_disconnect(self._build_request("/v1/videos"), body_fraction=0.5)

    def drop_sync_request(self) -> None:
        self._send_and_disconnect(
            self._build_request("/v1/videos/sync"), delay=self._index % 4 * _POLL_SECONDS
        )

    def stall_upload(self) -> None:
        with send_raw_request(self._build_request("/v1/videos"), body_fraction=0.5) as connection:
            assert read_status(connection) == 408

    def send_truncated_form(self) -> None:
        request = self._build_request("/v1/videos")
        body = request.read().rpartition(b"\r\n--")[0]
        headers = {"Content-Type": request.headers["content-type"]}
        response = self._client.post("/v1/videos", content=body, headers=headers)
        assert response.status_code == 400, response.text

    def send_oversized_frame(self) -> None:
        response = self._post("/v1/videos", size="4096x4096", num_frames=1)
        assert response.status_code == 400, response.text

    def send_oversized_scene(self) -> None:
        response = self._client.post("/v1/scenes", files={"scene": create_oversized_scene()})
        assert response.status_code == 413, response.text

    def send_oversized_body(self) -> None:
        request = self._build_request("/v1/videos")
        request.headers["Content-Length"] = str(2**30)
        with send_raw_request(request) as connection:
            assert read_status(connection) == 413

    def cancel_job(self) -> None:
        path = self._submit_job()
        if self._index % 2:  # cancel a running job; otherwise a queued one
            self._poll_while_status(path, "queued")
        self._client.delete(path).raise_for_status()
        assert self._client.get(path).status_code == 404

    def send_invalid_request(self) -> None:
        response = self._post("/v1/videos", **_INVALID_FIELDS[self._index % len(_INVALID_FIELDS)])
        assert response.status_code == 400, response.text

    def _build_request(self, path: str, **overrides: Any) -> httpx.Request:
        fields = self._case.fields | overrides
        return self._client.build_request("POST", path, data=fields, files=self._case.files)

    def _post(self, path: str, **overrides: Any) -> httpx.Response:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while (
            response := self._client.send(self._build_request(path, **overrides))
        ).status_code == 429:
            assert time.monotonic() < deadline, "the queue stayed full"
            self.rejection_count += 1
            time.sleep(float(response.headers["retry-after"]))
        return response

    def _submit_job(self) -> str:
        return f"/v1/videos/{self._post('/v1/videos').raise_for_status().json()['id']}"

    def _poll_while_status(self, path: str, *statuses: str) -> Any:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while (job := self._client.get(path).raise_for_status().json())["status"] in statuses:
            assert time.monotonic() < deadline, f"timed out waiting for the job: {job}"
            time.sleep(_POLL_SECONDS)
        return job

    def _wait_for_content_path(self) -> str:
        job = self._poll_while_status(path := self._submit_job(), "queued", "in_progress")
        assert job["status"] == "completed", job
        return f"{path}/content"

    def _compute_psnr(self, response: httpx.Response) -> float:
        return compute_psnr(
            decode_webp(response.raise_for_status().content), self._case.expected_frames
        )

    def _send_and_disconnect(
        self, request: httpx.Request, body_fraction: float = 1, delay: float = 0
    ) -> None:
        with send_raw_request(request, body_fraction):
            time.sleep(delay)
