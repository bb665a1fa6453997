"""Request bodies that are malformed, oversized, stalled or flattened."""

import json
import select
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import httpx2 as httpx
import openai
import pytest
from starlette.exceptions import HTTPException

from boxrt import InputError, Scene, Soft, Track
from boxrt.serve.fields import parse_fields
from boxrt.serve.local import Server
from boxrt.serve.settings import Settings
from load_client import read_status
from support.clients import (
    FAST_OPTIONS,
    SCENE,
    TIMEOUT_SECONDS,
    connect_socket,
    create_client,
    get_error_message,
)

JSON, URLENCODED = "application/json", "application/x-www-form-urlencoded"
BOX, OTHER_BOX = (0.1, 0.1, 0.4, 0.4), (0.5, 0.5, 0.9, 0.9)
POST_HEAD = (
    b"POST /v1/videos HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    b"Content-Length: %d\r\n\r\n"
)


def encode_body(**arguments):
    request = httpx.Request("POST", "http://localhost", **arguments)
    return request.read(), request.headers["content-type"]


def parse_body(body, content_type):
    return parse_fields(body, content_type, max_scene_mib=1)


def test_form_truncated_at_any_byte_is_rejected():
    body, content_type = encode_body(files={"scene": b"{}", "seed": (None, "7")})
    body = body.rstrip()
    assert parse_body(body, content_type) == {"scene": b"{}", "seed": "7"}
    for length in range(len(body)):
        with pytest.raises(InputError, match="truncated"):
            parse_body(body[:length], content_type)


def test_text_is_read_as_utf8_or_rejected():
    def encode_bodies(text):
        yield b"prompt=" + text, URLENCODED
        yield b"prompt=" + b"".join(b"%%%02X" % byte for byte in text), URLENCODED
        yield b'{"prompt": "%s"}' % text, JSON
        yield encode_body(files={"prompt": (None, text)})

    for body in encode_bodies("café".encode()):
        assert parse_body(*body) == {"prompt": "café"}
    for body in encode_bodies("café".encode("latin-1")):
        with pytest.raises(InputError, match=r"caf.* is not UTF-8"):
            parse_body(*body)


@pytest.mark.parametrize(
    ("body", "content_type", "expected"),
    [
        (b'{"seed": 1, "seed": 2}', JSON, "'seed' is given twice"),
        (b'{"scene": {"tracks": [1], "tracks": []}}', JSON, "'tracks' is given twice"),
        (b"--x--", "multipart/form-data", "malformed: No boundary"),
        (b"a=&" * 1001, URLENCODED, "at most 1000 fields"),
        (*encode_body(files=[("a", b"")] * 1001), "at most 1000 fields"),
        (b"scene[track]=1", URLENCODED, "is not a field; send a scene as JSON text"),
        (b"scene={}&scene[version]=1", URLENCODED, "'scene' is given twice"),
    ],
    ids=lambda value: value.partition(";")[0] if isinstance(value, str) else "body",  # no boundary
)
def test_malformed_body_is_rejected(body, content_type, expected):
    with pytest.raises(InputError, match=expected):
        parse_body(body, content_type)


def test_oversized_scene_is_rejected_before_it_is_parsed(monkeypatch):
    junk = b"{" + b'"k":0,' * 2**19
    bodies = [
        (b'{"scene": ' + junk, JSON),
        (b"scene=" + b"%7B" * 2**21, URLENCODED),
        (b"scene=" + "é".encode() * 2**20, URLENCODED),
        encode_body(files={"scene": junk}),
        encode_body(files={"scene": (None, junk)}),
    ]
    monkeypatch.delattr("boxrt.serve.fields.json")
    monkeypatch.delattr("boxrt.serve.fields.parse_qsl")
    for body in bodies:
        with pytest.raises(HTTPException, match=r"413: .* at most 1 MiB"):
            parse_body(*body)


@pytest.mark.parametrize("encoding", ["json", "data"])
def test_scene_limit_does_not_apply_to_a_data_url(encoding):
    fields = {"input_reference": f"data:image/png;base64,{b64encode(bytes(2**21)).decode()}"}
    assert parse_body(*encode_body(**{encoding: fields})) == fields


def test_oversized_upload_is_rejected_with_or_without_content_length(start_server):
    server = start_server(max_upload_mib=1)
    with create_client(server.url) as client:
        buffered = client.post(
            "/v1/videos", data=FAST_OPTIONS, files={"input_reference": bytes(2**20)}
        )
        assert "may contain at most 1 MiB" in get_error_message(buffered, 413)
        json_headers = {"content-type": JSON}
        streamed = client.post("/v1/videos", content=iter([b" " * 2**19] * 3), headers=json_headers)
        assert "may contain at most 1 MiB" in get_error_message(streamed, 413)

    with connect_socket(server.url) as connection:
        connection.sendall(POST_HEAD % 9_000_000_000)
        assert read_status(connection) == 413


def test_connection_is_closed_wherever_it_stalls(start_server):
    url = start_server(upload_timeout_seconds=1).url

    def send_and_stall(*messages):
        """Return the status of each response that arrives before the server disconnects."""
        with connect_socket(url) as connection:
            statuses = []
            for message in messages[:-1]:
                connection.sendall(message)
                statuses.append(read_status(connection))
            connection.sendall(messages[-1])
            assert connection.recv(1) == b""
            return statuses

    def send_slowly():
        with connect_socket(url) as connection:
            connection.sendall(POST_HEAD % 100)
            while not select.select([connection], [], [], 0.3)[0]:
                connection.sendall(b" ")
            return read_status(connection)

    cases = [
        ([b""], []),
        ([b"POST /v1/vid"], []),
        ([POST_HEAD % 1000 + b"{", b""], [408]),
        ([POST_HEAD % 9_000_000_000, b"{"], [413]),
    ]
    with ThreadPoolExecutor(len(cases) + 1) as pool:
        slow_status = pool.submit(send_slowly)
        statuses = pool.map(lambda case: send_and_stall(*case[0]), cases)
        assert list(statuses) == [expected for _, expected in cases]
        assert slow_status.result() == 408


def test_shutdown_does_not_wait_for_a_stalled_upload():
    server = Server(Settings(), port=0)
    with connect_socket(server.url) as connection:
        with server:
            head = (POST_HEAD % 1000).replace(b"Host", b"Expect: 100-continue\r\nHost")
            connection.sendall(head)
            assert connection.recv(1000).startswith(b"HTTP/1.1 100")
        assert connection.recv(1000) == b""  # after a timeout, uvicorn would send a 500


def test_health_is_answered_while_every_request_thread_is_busy(client, monkeypatch):
    started, release = Event(), Event()

    def block(_):
        started.set()
        assert release.wait(TIMEOUT_SECONDS)
        return SCENE

    monkeypatch.setattr(Scene, "from_json", block)
    with ThreadPoolExecutor(40) as pool:  # more than asyncio's own thread pool has
        uploads = [pool.submit(client.post, "/v1/scenes", data={"scene": "{}"}) for _ in range(40)]
        try:
            assert started.wait(TIMEOUT_SECONDS)
            assert client.get("/health").status_code == 200
            assert not any(upload.done() for upload in uploads)
        finally:
            release.set()
    assert {upload.result().status_code for upload in uploads} == {200}


@pytest.fixture(scope="module")
def flatten_scene():
    """Returns the form in which the openai client sends a scene that it is given as a dict."""
    requests = []
    transport = httpx.MockTransport(lambda x: requests.append(x) or httpx.Response(200, json={}))
    client = openai.OpenAI(
        base_url="http://localhost", api_key="k", http_client=httpx.Client(transport=transport)
    )

    def flatten(scene):
        with pytest.deprecated_call():
            client.videos.create(
                prompt="",
                extra_body={"scene": json.loads(scene.to_json())},
                extra_headers={"Content-Type": "multipart/form-data; boundary=x"},
            )
        return requests[-1].read(), requests[-1].headers["content-type"]

    return flatten


@pytest.mark.parametrize(
    "scene",
    [
        Scene([], margin="random"),
        Scene([Track({0: BOX}, path=[(0.5, 0.5), (0.7, 0.2)], phrase="12")], margin=0.25),
        Scene([{0: Soft(10, 10, 40, 40)}, {0: Soft(50, 50, 90, 90)}], "pixels", (100, 100)),
        Scene([Track({0: BOX}, phrase="a dog"), Track({-1: OTHER_BOX}, phrase="a ball")]),
        Scene([Track({0: BOX}, color=(1, 0, 0)), Track({3: OTHER_BOX}, color=(0, 0, 1))]),
    ],
)
def test_unambiguous_flattened_scene_is_read(flatten_scene, scene):
    assert Scene.from_json(parse_body(*flatten_scene(scene))["scene"]).to_json() == scene.to_json()


@pytest.mark.parametrize(
    ("tracks", "other_tracks"),
    [
        ([{0: BOX, -1: OTHER_BOX}], [{0: BOX}, {-1: OTHER_BOX}]),
        (
            [Track({0: BOX, -1: OTHER_BOX}, phrase="a dog")],
            [Track({0: BOX}, phrase="a dog"), {-1: OTHER_BOX}],
        ),
        (
            [{0: BOX}, Track({0: OTHER_BOX}, phrase="a"), {0: BOX}],
            [{0: BOX}, {0: OTHER_BOX}, Track({0: BOX}, phrase="a")],
        ),
        ([{0: Soft(*BOX)}, {0: OTHER_BOX}], [{0: BOX}, {0: Soft(*OTHER_BOX)}]),
    ],
)
def test_ambiguous_flattened_scene_asks_for_json_text(flatten_scene, tracks, other_tracks):
    body = flatten_scene(Scene(tracks))
    assert flatten_scene(Scene(other_tracks)) == body
    with pytest.raises(InputError, match="send a scene as JSON text"):
        parse_body(*body)
