"""The video's size and crop, for an image of another aspect ratio."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from boxrt import Request
from boxrt.generation_config import GenerationConfig
from boxrt.request.framing import frame_scene
from boxrt.request.settings import apply_options
from boxrt.runtime.dummy_inputs import prepare_dummy_request
from boxrt.runtime.prepared_request import prepare_request
from boxrt.scene import Scene
from boxrt_export.bundle_builder import create_bundle_preprocessor

DEFAULTS = GenerationConfig(width=832, height=480, other_sizes=[(480, 832), (624, 624)])


@pytest.mark.parametrize(
    ("image_size", "options", "expected"),
    [
        (None, {}, (832, 480)),
        ((3024, 4032), {}, (480, 832)),
        ((1000, 900), {}, (624, 624)),
        ((1280, 720), {}, (832, 480)),
        ((720, 1280), {"width": 640}, (640, 480)),
    ],
)
def test_default_size_is_nearest_to_the_aspect_ratio(image_size, options, expected):
    settings = apply_options(DEFAULTS, options, image_size)
    assert (settings.width, settings.height) == expected


@pytest.mark.parametrize(
    ("x0", "x1", "expected_left"),
    [(0.4, 0.6, 0.25), (0.1, 0.3, 0.1), (0.6, 0.9, 0.4), (0.8, 1.2, 0.5), (0.35, 1, 0.35)],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_crop_shifts_as_little_as_keeps_the_boxes_visible(x0, x1, expected_left, axis):
    box, crop = [0, 0, 1, 1], [0, 0, 1, 1]
    box[axis::2], crop[axis::2] = (x0, x1), (expected_left, expected_left + 0.5)
    image_size = (100, 200) if axis else (200, 100)
    framed = frame_scene(Scene([{0: box, -1: box}]), GenerationConfig(), image_size)
    assert framed.crop == pytest.approx(crop)


def test_images_follow_the_shifted_crop(shapes):
    image = Image.new("RGB", (200, 100))
    image.paste("white", (0, 0, 110, 100))
    box = (0, 0.2, 0.2, 0.6)
    request = Request("a ball", [{0: box, -1: box}], image, last_frame=image.reduce(2))
    *_, last, first = prepare_request(shapes.preprocessor, request).inputs.constraints
    assert np.min([first.image, last.image]) == 255


@pytest.mark.parametrize(("width", "warning_count"), [(64, 0), (72, 0), (96, 1)])
def test_size_far_from_the_trained_ones_is_logged(shapes, caplog, width, warning_count):
    shapes.generate("a ball", width=width, num_frames=1, num_inference_steps=1)
    assert sum("trained for 64x64" in message for message in caplog.messages) == warning_count


def test_crop_shows_the_key_of_an_object_that_leaves_on_the_far_side():
    scene = Scene([{0: (0.03, 0.3, 0.18, 0.6), -1: (1, 0.3, 1.15, 0.6)}])
    assert frame_scene(scene, GenerationConfig(), (200, 100)).crop == pytest.approx(
        (0.03, 0, 0.53, 1)
    )


def test_dummy_request_and_bundle_keep_the_default_size(shapes):
    defaults = GenerationConfig(width=96, height=56, other_sizes=[(64, 64)])
    model = replace(shapes.preprocessor, descriptor=replace(shapes.descriptor, defaults=defaults))
    assert prepare_dummy_request(model, None).noise.shape[2:] == (7, 12)
    config = SimpleNamespace(require_supported=id, options={}, control=None, format="onnx")
    assert create_bundle_preprocessor(model, config).defaults.other_sizes == ()
