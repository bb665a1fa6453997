"""The box editor in headless Chromium, against a real server."""

import json
import math
import os
import shutil
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import av
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from boxrt import Scene, Soft, Track

pytestmark = pytest.mark.xdist_group("serve")

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
TIMEOUT_MS = 60_000
PIXEL_TOLERANCE = 0.005  # about one pixel, as a fraction of the image
MARKUP = '<img src="x" onerror="document.title=1"><b>&amp;'
# A synthetic event, because Chromium can crash if it closes with the real dialog open.
CAN_UNLOAD_SCRIPT = "() => dispatchEvent(new Event('beforeunload', {cancelable: true}))"
EXIF_ORIENTATION, ROTATE_90 = 274, 6


class EditorPage:
    """The page object for the editor. Points are fractions of the image."""

    def __init__(self, page, server):
        self.page, self.url = page, server.url
        self.errors, self.requests = [], []
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: self.errors.append(error.message))
        page.on("console", lambda log: log.type == "error" and self.errors.append(log.text))
        page.on("request", lambda request: self.requests.append(request.url))
        page.goto(server.url)

    def consume_http_errors(self, status):
        """Assert that Chromium logged an HTTP error with `status`, and remove it from `errors`."""
        assert any(f"status of {status}" in error for error in self.errors)
        self.errors = [error for error in self.errors if f"status of {status}" not in error]

    def get_button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def get_field(self, label):
        return self.page.get_by_label(label, exact=True)

    def fill_field(self, label, text):
        self.get_field(label).fill(text)
        self.get_field(label).blur()

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def measure_boxes(self, selector, parent="#image-area"):
        """Measure in one call, because the page replaces its boxes whenever a schedule arrives."""
        return self.page.evaluate(
            """([selector, parent]) => {
              const {x, y, width, height} = document.querySelector(parent).getBoundingClientRect();
              return [...document.querySelectorAll(selector)]
                .map((element) => element.getBoundingClientRect())
                .map((box) => [box.left - x, box.top - y, box.right - x, box.bottom - y])
                .map((box) => box.map((side, index) => side / (index % 2 ? height : width)));
            }""",
            [selector, parent],
        )

    def measure_center(self, selector):
        x0, y0, x1, y1 = self.measure_boxes(selector)[-1]
        return (x0 + x1) / 2, (y0 + y1) / 2

    def to_page_pixels(self, points):
        self.page.locator("#image-area").wait_for()
        box = self.page.locator("#image-area").bounding_box()
        return [(box["x"] + x * box["width"], box["y"] + y * box["height"]) for x, y in points]

    def drag(self, *points, release=True):
        first, *others = self.to_page_pixels(points)
        self.page.mouse.move(*first)
        self.page.mouse.down()
        for point in others:
            self.page.mouse.move(*point)
        if release:
            self.page.mouse.up()

    def open_file(self, path):
        with self.page.expect_file_chooser() as chooser:
            self.get_button("Add a photo" if path.suffix != ".json" else "Open").click()
        chooser.value.set_files(path)

    def drop_files(self, texts_by_name):
        self.page.evaluate(
            """(files) => {
              const dataTransfer = new DataTransfer();
              for (const name in files) dataTransfer.items.add(new File([files[name]], name));
              dispatchEvent(new DragEvent("drop", { dataTransfer }));
            }""",
            texts_by_name,
        )

    def download_file(self, button):
        with self.page.expect_download() as download:
            self.get_button(button).click()
        return Path(download.value.path())

    def save_scene(self):
        return Scene.load(self.download_file("Save"))

    def start_job(self, steps):
        if not self.get_field("Steps").is_visible():
            self.page.get_by_text("Advanced").click()
        self.get_field("Steps").fill(str(steps))
        with self.page.expect_response("**/v1/videos") as response:
            self.get_button("Generate").click()
        return f"{self.url}/v1/videos/{response.value.json()['id']}"

    def wait_for_playback(self):
        has_played = "() => document.querySelector('video').currentTime > 0"
        self.page.wait_for_function(has_played)


@pytest.fixture(scope="module")
def launch_browser():
    chromium = shutil.which("chromium")
    if chromium is None:
        (pytest.fail if "CI" in os.environ else pytest.skip)("needs chromium on PATH")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield partial(playwright.chromium.launch, executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture
def server_key():
    return None


@pytest.fixture
def editor(launch_browser, start_server, server_key):
    """On teardown, asserts that the page logged no errors and made no cross-origin requests."""
    server = start_server(api_key=server_key)
    with launch_browser() as browser:
        editor = EditorPage(browser.new_page(viewport={"width": 1280, "height": 800}), server)
        yield editor
    assert editor.errors == []
    same_origin = (f"{server.url}/", f"blob:{server.url}/")
    assert [url for url in editor.requests if not url.startswith(same_origin)] == []


def approx_array(values, tolerance=PIXEL_TOLERANCE):
    return pytest.approx(np.array(values), abs=tolerance)


def test_drawn_boxes_and_path_generate_playable_video(editor):
    page = editor.page
    editor.drag((0.1, 0.1), (0.4, 0.3))
    editor.drag(editor.measure_center(".end-handle"), (0.75, 0.2))
    editor.drag((0.1, 0.7), (0.3, 0.9))
    editor.get_button("Draw path").click()
    arc = [(0.2 + 0.6 * t, 0.8 - 0.3 * math.sin(math.pi * t)) for t in np.linspace(0, 1, 21)]
    editor.drag(*arc)

    ball, triangle = editor.save_scene().tracks
    assert [ball.keys[0], ball.keys[-1]] == approx_array(
        [(0.1, 0.1, 0.4, 0.3), (0.6, 0.1, 0.9, 0.3)]
    )
    assert triangle.keys[-1] == approx_array((0.7, 0.7, 0.9, 0.9))
    assert 3 <= len(triangle.path) < 12
    assert min(y for _, y in triangle.path) == approx_array(0.5)
    prompt = "a red ball and a green triangle on a white background"
    expect(editor.get_field("Prompt")).to_have_value(prompt)

    job_url = editor.start_job(steps=2)
    editor.wait_for_playback()
    scheduled = page.request.get(f"{job_url}/boxes").json()["frames"]
    for frame in 15, 7:
        editor.get_field("Video frame").fill(str(frame))
        expect(page.locator("#frame-number")).to_have_text(str(frame))
        displayed = editor.measure_boxes("#overlay .box", "video")
        assert displayed == approx_array([box["xyxy"] for box in scheduled[frame]])
    editor.get_field("Playhead").click(position={"x": 0, "y": 9})
    editor.press_keys(*["ArrowRight"] * 7)
    assert editor.measure_boxes(".scheduled") == approx_array(displayed)

    editor.get_button("Show boxes on the video").click()
    expect(page.locator("#overlay")).to_be_hidden()
    page.locator("#reuse-seed").click()
    expect(editor.get_field("Seed")).to_have_value(page.request.get(job_url).json()["seed"])
    with av.open(editor.download_file("MP4")) as container:
        assert len(list(container.decode())) == 16


def test_each_keyframe_edit_is_one_undo_step(editor):
    editor.drag((0.1, 0.1), (0.2, 0.2), (0.3, 0.3))
    editor.press_keys("e")
    editor.drag(editor.measure_center('[data-sides="se"]'), (1, 0.4), (1.2, 0.5))
    before = editor.save_scene()
    assert before.tracks[0].keys[-1] == approx_array((0.65, 0.1, 1.2, 0.5))

    left, y = editor.measure_center('.key[data-frame="0"]')
    right, _ = editor.measure_center('.key[data-frame="15"]')
    frame_xs = np.linspace(left, right, 16)
    editor.page.mouse.dblclick(*editor.to_page_pixels([(frame_xs[5], y)])[0])
    editor.drag((frame_xs[5], y), (frame_xs[7], y), (frame_xs[9], y))
    editor.press_keys("s", ".", ".", "f")
    editor.fill_field("Frames", "24")
    after = editor.save_scene()
    keys = after.tracks[0].keys
    assert list(keys) == [0, 9, 11, -1]
    assert isinstance(keys[9], Soft)
    assert keys[11] is None

    editor.press_keys(*["Control+z"] * 5)
    assert editor.save_scene() == before
    editor.press_keys(*["Control+Shift+z"] * 5)
    editor.drag((0.5, 0.7), (0.8, 0.9), release=False)
    editor.press_keys("Escape")
    editor.page.mouse.up()
    assert editor.save_scene() == after

    editor.fill_field("Frames", "4")
    assert editor.save_scene().tracks[0].keys == dict(
        zip([0, 1, 2, -1], keys.values(), strict=True)
    )


def test_scene_round_trips_and_markup_is_escaped(editor, tmp_path):
    page = editor.page
    entering_keys = {
        0: (-0.3, 0.2, 0, 0.9),
        4: None,
        19: Soft(0.4, 0.2, 0.7, 1 / 3),
        -2: (0, 0, 1, 1),
    }
    scene = Scene(
        [
            Track(entering_keys, phrase=MARKUP, color=(0.123, 0.5, 1)),
            Track({2: (0.1, 0.1, 0.2, 0.2)}, path=[(0.5, 0.123456), (1.2, 0.7)]),
        ],
        margin="random",
    )
    editor.drag((0.1, 0.1), (0.3, 0.3))
    editor.open_file(scene.save(tmp_path / "park.json"))
    expect(editor.get_field("Frames")).to_have_value("20")
    assert editor.save_scene() == scene
    page.wait_for_function(CAN_UNLOAD_SCRIPT)

    expect(page.locator(".tag")).to_have_text([MARKUP])
    expect(page.locator(".row-name").first).to_have_text(MARKUP)
    expect(editor.get_field("Prompt")).to_have_value(f"{MARKUP} on a white background")
    invalid_path = tmp_path / "wrong.json"
    invalid_path.write_text(json.dumps({"version": 1, "tracks": [], "<b>": 1}))
    editor.open_file(invalid_path)
    expect(page.locator("#notification")).to_contain_text("<b>")
    expect(page.locator("b, [onerror]")).to_have_count(0)
    editor.consume_http_errors(400)

    editor.get_button("Undo").click()
    expect(editor.get_field("Phrase of object 1")).to_have_value("a red ball")
    assert not page.evaluate(CAN_UNLOAD_SCRIPT)


def test_image_with_different_aspect_ratio_is_cropped_with_its_boxes(editor, tmp_path):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = ROTATE_90
    Image.new("RGB", (100, 200), "white").save(tmp_path / "wide.jpg", exif=exif)
    keys = {0: (50, 10, 100, 50), -1: (100, 50, 150, 90)}
    editor.open_file(tmp_path / "wide.jpg")
    editor.open_file(Scene([keys], units="pixels").save(tmp_path / "pixels.json"))
    expect(editor.page.locator(".span")).to_be_visible()
    assert editor.measure_boxes("#crop") == approx_array([(0.25, 0, 0.75, 1)])
    assert editor.measure_boxes(".current") == approx_array([(0.25, 0.1, 0.5, 0.5)])

    editor.fill_field("Frames", "3")
    editor.press_keys("Home", ".")
    editor.page.wait_for_function(
        "() => document.querySelector('.interpolated')?.style.top === '30%'"
    )
    assert editor.measure_boxes(".interpolated") == approx_array([(0.375, 0.3, 0.625, 0.7)])
    job_url = editor.start_job(steps=1)
    editor.wait_for_playback()
    [[first], *_] = editor.page.request.get(f"{job_url}/boxes").json()["frames"]
    assert first["xyxy"] == approx_array((0, 0.1, 0.5, 0.5))


def test_errors_state_cause_cover_no_box_and_clear_when_fixed(editor, tmp_path):
    page = editor.page
    Image.new("RGB", (100, 200), "white").save(tmp_path / "tall.png")
    editor.open_file(tmp_path / "tall.png")
    editor.drop_files({"gt.txt": "1,1,10,10,20,20,1"})
    expect(page.locator("#notification")).to_contain_text("boxrt import")
    too_far_apart = Scene([{0: (0.49, 0.98, 0.51, 1), -1: (0.4, 0.1, 0.6, 0.2)}])  # for any crop
    editor.drop_files({"cat.heic": "?", "low.json": too_far_apart.to_json()})
    expect(page.locator("#schedule-error")).to_be_visible()
    assert "Cannot open cat.heic" in page.locator("#notification").inner_text()
    [(_, _, _, box_bottom)], [(_, message_top, _, _)] = map(
        editor.measure_boxes, [".current", "#schedule-error"]
    )
    assert box_bottom < message_top

    editor.fill_field("Prompt", "a red ball")
    editor.get_button("Generate").click()
    expect(page.locator("#job-error")).to_be_visible()
    editor.drag(editor.measure_center(".current"), (0.5, 0.5))
    assert editor.measure_boxes(".current") == approx_array(
        [(0.49, 0.49, 0.51, 0.51)]
    )  # moved, not resized
    expect(page.locator("#job-error")).to_be_hidden()
    editor.consume_http_errors(400)


def test_cancel_deletes_job(editor):
    job_url = editor.start_job(steps=200)
    expect(editor.page.locator("#job-percent")).not_to_have_text("0%")
    with editor.page.expect_response(lambda response: response.request.method == "DELETE"):
        editor.get_button("Cancel").click()
    assert editor.page.request.get(job_url).status == 404
    expect(editor.get_button("Generate")).to_be_enabled()
    expect(editor.page.locator("#player")).to_be_hidden()


@pytest.mark.parametrize("server_key", ["sesame"])
def test_api_key_is_requested_once(editor):
    editor.get_field("API key").fill("wrong")
    editor.press_keys("Enter")
    expect(editor.page.get_by_text("The server rejected that key.")).to_be_visible()
    editor.get_field("API key").fill("sesame")
    editor.press_keys("Enter")
    expect(editor.page.locator("#stage")).to_be_visible()

    editor.page.reload()
    editor.fill_field("Frames", "2")
    editor.start_job(steps=1)
    editor.wait_for_playback()
    editor.consume_http_errors(401)


def test_default_negative_prompt_is_shown_dropped_at_guidance_1_and_cleared(
    launch_browser, start_server, negative_prompt_runtime, monkeypatch
):
    submit = Mock(wraps=negative_prompt_runtime.submit)
    monkeypatch.setattr(negative_prompt_runtime, "submit", submit)
    with launch_browser() as browser:
        editor = EditorPage(browser.new_page(), start_server(negative_prompt_runtime))
        editor.page.locator("#prompt").fill("a red ball")
        editor.page.get_by_text("Advanced").click()
        expect(editor.get_field("Negative prompt")).to_have_value("blue")
        editor.fill_field("Guidance", "1")
        editor.start_job(steps=1)
        editor.wait_for_playback()
        editor.fill_field("Guidance", "")
        editor.fill_field("Negative prompt", "")
        editor.start_job(steps=1)
    negative_prompts = [
        call.args[0].options.get("negative_prompt") for call in submit.call_args_list
    ]
    assert (negative_prompts, editor.errors) == ([None, ""], [])
