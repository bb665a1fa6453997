"""HTTP client helpers for the server tests."""

import io
import socket
import time

import av
import httpx2 as httpx
import numpy as np
from PIL import Image

import boxrt

TIMEOUT_SECONDS = 120
SCENE = boxrt.Scene([{0: (0.1, 0.1, 0.4, 0.4), -1: (0.5, 0.5, 0.9, 0.9)}])
FAST_OPTIONS = {"prompt": "a red ball", "size": "32x32", "num_frames": 2, "num_inference_steps": 2}
SLOW_OPTIONS = FAST_OPTIONS | {"num_inference_steps": 200, "size": "64x64", "num_frames": 64}


def create_client(url, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.Client(base_url=url, headers=headers, timeout=TIMEOUT_SECONDS, trust_env=False)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {TIMEOUT_SECONDS} s"
        time.sleep(0.02)
    return result


def submit_job(client, fields=FAST_OPTIONS):
    return client.post("/v1/videos", data=fields).raise_for_status().json()["id"]


def wait_for_status(client, job_id, *statuses):
    def get_job_if_ready():
        job = client.get(f"/v1/videos/{job_id}").raise_for_status().json()
        return job if job["status"] in statuses else None

    return wait_until(get_job_if_ready)


def wait_for_job(client, job_id):
    return wait_for_status(client, job_id, "completed", "failed")


def decode_mp4(content):
    with av.open(io.BytesIO(content)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def get_error_message(response, status):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


def connect_socket(url):
    address = httpx.URL(url)
    return socket.create_connection((address.host, address.port), TIMEOUT_SECONDS)


def encode_png(size, color="grey"):
    Image.new("RGB", size, color).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
