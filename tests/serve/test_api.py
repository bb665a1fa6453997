"""Video generation over HTTP."""

import json
from base64 import b64encode

import numpy as np
import openai
import pytest

from boxrt.perception.boxes import compute_iou
from boxrt.perception.color_detector import find_color_box
from boxrt.scene import Scene, schedule
from fidelity import decode_webp
from support.clients import (
    FAST_OPTIONS,
    SCENE,
    create_client,
    decode_mp4,
    encode_png,
    get_error_message,
    submit_job,
    wait_for_job,
)


@pytest.mark.filterwarnings("ignore:The Sora API:DeprecationWarning")
def test_openai_client_generates_a_video_that_follows_its_box(start_server):
    client = openai.OpenAI(base_url=f"{start_server(api_key='k').url}/v1", api_key="k")
    extra_body = {"scene": SCENE.to_json(), "seed": 7, "num_inference_steps": 8}
    job = client.videos.create_and_poll(
        prompt="a red ball on a white background",
        model="shapes",
        seconds="2",
        extra_body=extra_body,
    )
    assert (job.status, job.progress, job.size, job.seconds) == ("completed", 100, "64x64", "2")
    assert job.created_at <= job.completed_at < job.expires_at
    frames = decode_mp4(client.videos.download_content(job.id).read())
    assert len(frames) == 16
    assert compute_iou(find_color_box("red", frames[-1]), np.array(SCENE.tracks[0].keys[-1])) > 0.6

    with pytest.raises(openai.BadRequestError, match="cannot read the image"):
        client.videos.create(prompt="a ball", input_reference=("a.png", b"not an image"))
    assert [model.id for model in client.models.list()] == ["shapes"]
    assert client.models.retrieve("shapes").id == "shapes"
    assert [listed_job.id for listed_job in client.videos.list()] == [job.id]
    assert client.videos.delete(job.id).deleted
    with pytest.raises(openai.NotFoundError):
        client.videos.retrieve(job.id)


def test_form_and_json_requests_match_the_python_api(client, shapes):
    options = {"seed": 2**63 + 1, "guidance_scale": 3, "negative_prompt": "blue", "sampler": "lcm"}
    size = {"width": 32, "height": 32, "num_frames": 2, "num_inference_steps": 2}
    fields, image = FAST_OPTIONS | options | {"output_format": "webp"}, encode_png((90, 40))

    files = {"input_reference": ("a.png", image), "scene": SCENE.to_json().encode("utf-16")}
    response = client.post("/v1/videos/sync", data=fields, files=files)
    expected = shapes.generate("a red ball", SCENE, image, **options | size)
    assert np.array_equal(decode_webp(response.content), expected.frames)
    assert response.headers["content-type"] == "image/webp"
    assert response.headers["x-seed"] == str(options["seed"])

    response = client.post("/v1/videos/sync", json=fields | {"scene": json.loads(SCENE.to_json())})
    expected = shapes.generate("a red ball", SCENE, **options | size)
    assert np.array_equal(decode_webp(response.content), expected.frames)
    assert client.get("/v1/videos").json()["data"] == []


def test_fields_of_other_servers_match_the_python_api(client, shapes):
    options = {"width": 24, "height": 16, "num_frames": 1, "num_inference_steps": 1, "seed": 1}
    image = encode_png((90, 40), "blue")
    data_url = f"data:image/png;base64,{b64encode(image).decode()}"
    expected = shapes.generate("a red ball", None, image, **options)
    fields = options | {"prompt": "a red ball", "n": 1, "output_format": "webp"}
    for body in (
        {"data": fields | {"input_reference": data_url, "size": "24x16"}},
        {"data": fields, "files": {"input_reference[image_url]": (None, data_url)}},
        {"json": fields | {"input_reference": {"image_url": data_url}}},
    ):
        response = client.post("/v1/videos/sync", **body).raise_for_status()
        assert np.array_equal(decode_webp(response.content), expected.frames)


def test_model_is_retrieved_by_an_id_that_contains_a_slash(start_server):
    with create_client(start_server(name="demo/shapes").url) as client:
        [listed] = client.get("/v1/models").json()["data"]
        assert client.get("/v1/models/demo/shapes").json() == listed
        assert "runs 'demo/shapes'" in get_error_message(client.get("/v1/models/shapes"), 404)


def test_range_request_returns_the_selected_bytes(client):
    path = f"/v1/videos/{wait_for_job(client, submit_job(client))['id']}/content"
    size = len(video := client.get(path).content)

    def download(byte_range):
        response = client.get(path, headers={"Range": byte_range})
        return response.status_code, response.headers.get("content-range"), response.content

    for byte_range, first, last in (
        ("0-1", 0, 1),
        ("10-", 10, size - 1),
        ("-3", size - 3, size - 1),
        (f"5-{size}", 5, size - 1),
        (f"-{size + 1}", 0, size - 1),
    ):
        expected = 206, f"bytes {first}-{last}/{size}", video[first : last + 1]
        assert download(f"bytes={byte_range}") == expected
    for byte_range in f"{size}-", "-0", "5-2":
        assert download(f"bytes={byte_range}")[:2] == (416, f"bytes */{size}")
    for byte_range in "bytes=0-1,4-5", "frames=0-1", "bytes=-":
        assert download(byte_range) == (200, None, video)


def test_job_reports_its_seed_and_scheduled_boxes(client):
    scene = Scene(SCENE.tracks, margin=0.1)
    fields = FAST_OPTIONS | {"scene": scene.to_json(), "num_frames": 3}
    job = wait_for_job(client, submit_job(client, fields))
    assert job["control"] == "adapter"
    sync_content = client.post("/v1/videos/sync", data=fields | {"seed": job["seed"]}).content
    assert client.get(f"/v1/videos/{job['id']}/content").content == sync_content

    boxes = client.get(f"/v1/videos/{job['id']}/boxes").json()
    expected = schedule(scene, 3, image_size=(32, 32))
    assert [box["xyxy"] for [box] in boxes["frames"]] == expected.boxes[:, 0].tolist()
    assert [box["hard"] for [box] in boxes["frames"]] == [True, False, True]
    schedule_response = client.post(
        "/v1/schedules", data={"scene": scene.to_json(), "num_frames": 3}
    )
    assert schedule_response.json()["frames"] == boxes["frames"]


def test_schedule_applies_the_crop_to_its_boxes(client):
    scene = {"version": 1, "tracks": [{"keys": [{"frame": 0, "xyxy": [0.125, 0, 0.875, 0.5]}]}]}
    fields = {"scene": scene, "size": "64x64", "image_size": "200x100", "num_frames": 2}
    schedule_response = client.post("/v1/schedules", json=fields).json()
    assert schedule_response["crop"] == [0.25, 0, 0.75, 1]
    assert schedule_response["objects"] == [[[-0.25, 0, 1.25, 0.5]], [None]]
    assert schedule_response["frames"] == [[{"xyxy": [0, 0, 1, 0.5], "hard": True}], [None]]


def test_empty_form_fields_are_ignored(client):
    parts = {
        name: (None, str(value))
        for name, value in (FAST_OPTIONS | {"scene": "", "seed": ""}).items()
    }
    request = client.build_request(
        "POST", "/v1/videos", files=parts | {"input_reference": ("_", b"")}
    )
    assert client.send(request).status_code == 400  # an empty file with a filename
    body_without_filename = request.read().replace(b'filename="_"', b'filename=""')
    headers = {"Content-Type": request.headers["content-type"]}
    assert (
        client.post("/v1/videos", content=body_without_filename, headers=headers).status_code == 200
    )


def test_job_list_is_paginated(client):
    first, second, third = (submit_job(client) for _ in range(3))

    def list_jobs(**query):
        page = client.get("/v1/videos", params=query).json()
        return [job["id"] for job in page["data"]], page["has_more"]

    assert list_jobs(limit=2) == ([third, second], True)
    client.delete(f"/v1/videos/{second}")
    assert list_jobs(limit=2, after=second) == ([first], False)
    assert list_jobs(order="asc", after=first) == ([third], False)
    assert "limit" in client.get("/v1/videos?limit=1000").json()["error"]["message"]


def test_openapi_schema_describes_the_form(client):
    paths = client.get("/openapi.json").json()["paths"]
    form = paths["/v1/videos"]["post"]["requestBody"]["content"]["multipart/form-data"]["schema"]
    assert form["required"] == ["prompt"]
    assert "$defs" not in form  # which OpenAPI would not find there


@pytest.mark.parametrize("encoding", ["json", "data", "files"])
def test_empty_negative_prompt_disables_the_default(
    start_server, negative_prompt_runtime, shapes, encoding
):
    options = {"seed": 1, "width": 32, "height": 32, "num_frames": 2, "num_inference_steps": 2}
    with create_client(start_server(negative_prompt_runtime).url) as client:
        for extra_fields, effective in ({}, "blue"), ({"negative_prompt": ""}, ""):
            fields = FAST_OPTIONS | {"seed": 1, "output_format": "webp"} | extra_fields
            if encoding == "files":  # multipart text fields
                fields = {name: (None, str(value)) for name, value in fields.items()}
            response = client.post("/v1/videos/sync", **{encoding: fields}).raise_for_status()
            expected = shapes.generate(FAST_OPTIONS["prompt"], negative_prompt=effective, **options)
            assert np.array_equal(decode_webp(response.content), expected.frames)


def test_best_of_reports_the_selected_seed_and_its_score(client, shapes):
    image, options = encode_png((90, 40)), {"seed": 3, "best_of": 3, "control": "adapter"}
    size = {"width": 32, "height": 32, "num_frames": 2, "num_inference_steps": 2}
    fields = FAST_OPTIONS | options | {"scene": SCENE.to_json(), "output_format": "webp"}
    response = client.post("/v1/videos/sync", data=fields, files={"last_frame": ("a.png", image)})
    expected = shapes.generate("a red ball", SCENE, last_frame=image, **options | size)
    assert np.array_equal(decode_webp(response.content), expected.frames)
    assert response.headers["X-Seed"] == str(expected.seed)
    assert float(response.headers["X-IoU"]) == pytest.approx(expected.score.mean_iou, abs=1e-3)

    response = client.post("/v1/videos", data=fields | {"best_of": 16, "num_inference_steps": 13})
    assert "at most 200 steps for one job" in get_error_message(response, 400)
