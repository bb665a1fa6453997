"""Requests and settings that the server rejects, and their error messages."""

import socket
from unittest.mock import Mock

import pytest

import boxrt
from boxrt.generation_config import GenerationConfig
from boxrt.serve.local import Server
from boxrt.serve.schemas import VideoRequest
from boxrt.serve.settings import Settings
from boxrt.serve.worker import ModelWorker
from support.clients import (
    FAST_OPTIONS,
    SCENE,
    create_client,
    encode_png,
    get_error_message,
    submit_job,
    wait_for_job,
)

NINE_TRACKS = boxrt.Scene(SCENE.tracks * 9).to_json()

INVALID_FIELDS = [
    ({"prompt": "a ball " * 12}, "prompt: it is 24 tokens long"),
    ({"size": "big"}, "size: got 'big'; write WIDTHxHEIGHT"),
    ({"size": "0x8"}, "size: got '0x8'"),
    ({"size": "60x64"}, "width: got 60; it must be a multiple of 8"),
    ({"size": "4096x4096"}, "33.6 megapixels, and this server makes at most 32"),
    ({"size": "4096x4096", "num_frames": 1}, "16.78 megapixels, and this server's limit for one"),
    ({"width": 64}, "width: got 64, and size is 32x32; omit one"),
    ({"n": 2}, "n: got 2; a job makes one video"),
    ({"input_reference": "data:image/png;base64,a b"}, "not valid base64"),
    ({"input_reference": "data:image/png"}, "--form-string"),
    ({"num_frames": 513}, "num_frames: "),
    ({"num_inference_steps": 201}, "at most 200"),
    ({"seconds": 3}, "3 at 8 fps are 24 frames, and num_frames is 2"),
    ({"guidance_scale": "nan"}, "guidance_scale: "),
    ({"output_format": "gif", "fps": 60}, "supports at most 50 fps"),
    ({"steps": 3}, "'steps' is not a field; use prompt, scene"),
    ({"scene": NINE_TRACKS}, "9 objects, and 'shapes' has 8 slots"),
    ({"scene": "examples/end_box.json"}, "scene: not valid JSON"),
    ({"input_reference": "docs/examples.png"}, "opens no path or URL"),
    ({"input_reference": "http://localhost/a.png"}, "opens no path or URL"),
    ({"model": "modelscope"}, "this server runs only 'shapes'"),
    ({"adapter": "some/module"}, "'adapter' is not a field"),
]


def test_invalid_request_is_rejected_before_it_is_queued(client, shapes, monkeypatch):
    monkeypatch.setattr(shapes._batcher, "add", lambda *_: pytest.fail("it was queued"))
    for fields, expected in INVALID_FIELDS:
        for body in "data", "json":
            assert expected in get_error_message(
                client.post("/v1/videos", **{body: FAST_OPTIONS | fields}), 400
            )
    assert "prompt: Field required" in get_error_message(client.post("/v1/videos", json={}), 400)
    assert "send a form" in get_error_message(client.post("/v1/videos", content="{}"), 400)
    lone_surrogate = SCENE.to_json().replace('"keys"', '"phrase": "\\ud83d", "keys"')
    assert "phrase" in get_error_message(
        client.post("/v1/scenes", data={"scene": lone_surrogate}), 400
    )
    assert "given twice" in get_error_message(
        client.post("/v1/videos", data={"prompt": ["a", "b"]}), 400
    )
    assert "JSON object" in get_error_message(client.post("/v1/videos", json=["a ball"]), 400)
    monkeypatch.setattr("boxrt.media.image.MAX_PIXELS", 99)
    files = {"input_reference": encode_png((10, 10))}
    assert "it is 10x10" in get_error_message(
        client.post("/v1/videos", data=FAST_OPTIONS, files=files), 400
    )
    assert client.get("/v1/videos").json()["data"] == []


def test_frame_limit_admits_default_and_warm_sizes_unless_it_is_set():
    request, defaults = (
        VideoRequest(prompt="", width=2048, height=1024, num_frames=1),
        GenerationConfig(),
    )
    large_defaults = GenerationConfig(width=2048, height=1024)
    with pytest.raises(boxrt.InputError, match=r"limit for one frame is 1\.05"):
        request.options(defaults, Settings())
    assert request.options(large_defaults, Settings())["width"] == 2048
    assert request.options(defaults, Settings(warm="2048x1024"))["width"] == 2048
    with pytest.raises(boxrt.InputError, match="limit for one frame is 2;"):
        request.options(large_defaults, Settings(max_frame_megapixels=2))


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://example.invalid"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://["}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),  # another port of this machine
        ({"Sec-Fetch-Site": "same-origin", "Host": "example.invalid"}, 403),
        ({"Origin": "http://localhost:1", "Host": "localhost:1"}, 200),
        ({"Sec-Fetch-Site": "same-origin", "Host": "[::1]:1"}, 200),
    ],
)
def test_cross_origin_requests_are_rejected(client, headers, status):
    assert client.post("/v1/videos", data=FAST_OPTIONS, headers=headers).status_code == status


def test_host_must_be_a_well_formed_loopback_name(client):
    accepted = "localhost", "LOCALHOST:80", "127.0.0.2:1", "[::1]"
    rejected = "ab.example", "a{b.example", "a.example@localhost", "localhost/a.example", ""
    rejected += "localhost:a.example", "localhost.a.example", "[::1%a.example]", "[localhost]"
    statuses = {
        host: client.get("/v1/models", headers={"Host": host}).status_code
        for host in accepted + rejected
    }
    assert statuses == dict.fromkeys(accepted, 200) | dict.fromkeys(rejected, 403)


def test_each_api_key_sees_only_its_own_jobs(start_server):
    url = start_server(api_key="first second").url
    with create_client(url, "first") as owner, create_client(url, "second") as other:
        job_id, other_id = submit_job(owner), submit_job(other)
        wait_for_job(owner, job_id)
        absent = get_error_message(other.get("/v1/videos/absent"), 404)
        routes = ("GET", ""), ("GET", "/content"), ("GET", "/boxes"), ("DELETE", "")
        for method, suffix in routes:
            response = other.request(method, f"/v1/videos/{job_id}{suffix}")
            assert get_error_message(response, 404) == absent
        for client, expected_id in (owner, job_id), (other, other_id):
            assert [job["id"] for job in client.get("/v1/videos").json()["data"]] == [expected_id]
        for method, suffix in routes:
            assert owner.request(method, f"/v1/videos/{job_id}{suffix}").status_code == 200


@pytest.mark.parametrize(
    ("flags", "variable"), [(["--api-key", "a,b", "--api-key", "c"], "unused"), ([], " a,b\nc ")]
)
def test_api_keys_come_from_flags_or_the_environment(run_cli, monkeypatch, flags, variable):
    monkeypatch.setenv("BOXRT_API_KEY", variable)
    monkeypatch.setattr("boxrt.serve.local.Server", server_class := Mock())
    monkeypatch.setattr("boxrt.serve.lifecycle.serve_until_stopped", Mock())
    assert run_cli("serve", *flags)[0] == 0
    assert [key.get_secret_value() for key in server_class.call_args.args[0].api_key] == [
        "a,b",
        "c",
    ]


def test_api_key_is_required_except_for_probes_and_the_editor(start_server):
    url = start_server(api_key="sesame").url
    with create_client(url, "sesam") as unauthorized, create_client(url, "sesame") as authorized:
        for path in "/v1/videos", "/v1/videos/any/content", "/v1/models", "/metrics":
            assert "API key" in get_error_message(unauthorized.get(path), 401)
        assert unauthorized.post("/v1/videos", data=FAST_OPTIONS).status_code == 401
        assert (
            unauthorized.get("/v1/models", headers={"Authorization": b"\xff \xff"}).status_code
            == 401
        )
        assert [unauthorized.get(path).status_code for path in ("/health", "/ready", "/")] == [
            200
        ] * 3
        assert authorized.get("/v1/models", headers={"Host": "example.invalid"}).status_code == 200


def test_model_directory_is_not_exposed_to_clients(model_directory):
    settings = Settings(model=str(model_directory))
    with Server(settings, port=0) as server, create_client(server.url) as client:
        server.open(ModelWorker(boxrt.load(model_directory, device="cpu"), settings))
        response = client.post("/v1/videos", data=FAST_OPTIONS | {"scene": NINE_TRACKS})
        assert "and 'model' has 8 slots" in get_error_message(response, 400)
        assert client.get("/v1/models").json()["data"][0]["id"] == "model"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--host", "0.0.0.0"], "needs an API key"),
        (["--host", ""], "needs an API key"),
        (["--api-key", ""], "api_key: it must be one or more"),
        (["--warm", "256"], "write WIDTHxHEIGHT or WIDTHxHEIGHTxFRAMES"),
        (["--keep-seconds", "inf"], "keep_seconds: Input should be a finite number"),
        (["--max-jobs", "0"], "max_jobs: "),
        (["--ingresses", "3"], "add --replicas"),
    ],
)
def test_invalid_flags_are_rejected_before_the_server_listens(
    run_cli, monkeypatch, flags, expected
):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listened"))
    exit_code, _, stderr = run_cli("serve", "--model", "shapes", *flags)
    assert exit_code == 2
    assert expected in stderr


def test_port_in_use_is_reported(run_cli, server):
    port = server.url.rpartition(":")[2]
    exit_code, _, stderr = run_cli("serve", "--model", "shapes", "--port", port)
    assert exit_code == 2
    assert f"cannot listen on 127.0.0.1:{port}" in stderr
