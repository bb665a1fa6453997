import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from boxrt.errors import InputError
from boxrt.media import fit_image, read_image
from boxrt.request.preview import preview
from boxrt.scene import Scene, Track

EXAMPLE = Path(__file__).parents[2] / "examples" / "two_objects.json"
RED, BLUE = (255, 0, 0), (0, 0, 200)


def find_color_bounds(frame, color):
    y, x = np.nonzero(abs(frame - np.int16(color)).max(axis=-1) < 40)
    return x.min(), y.min(), x.max() + 1, y.max() + 1


def test_boxes_align_with_objects_in_rotated_and_cropped_image(tmp_path):
    upright, exif = Image.new("RGB", (400, 200), "grey"), Image.Exif()
    upright.paste(BLUE, (120, 20, 180, 80))
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(image_path := tmp_path / "photo.png", exif=exif)
    scene = Scene([{0: (120, 20, 180, 80), -1: (200, 100, 280, 180)}], "pixels")

    first, last = preview(scene, image_path, num_frames=2).frames
    generated, _ = fit_image(read_image(image_path), 256, 256)
    assert_allclose(
        find_color_bounds(last, BLUE),
        np.multiply(find_color_bounds(generated, BLUE), 640 / 256),
        atol=3,
    )
    assert find_color_bounds(first, RED) == (64, 64, 256, 256)
    assert_allclose(find_color_bounds(last, BLUE), find_color_bounds(first, RED), atol=2)
    assert find_color_bounds(last, RED) == (320, 320, 576, 576)


def test_model_name_sets_default_size_and_fps():
    assert repr(preview([], model="zeroscope", num_frames=2)).startswith(
        "Video(2 frames of 640x356, fps=8"
    )
    assert preview([], model="shapes", num_frames=1, height=128).frames.shape == (1, 640, 320, 3)
    with pytest.raises(InputError, match="give its width, height, num_frames and fps instead"):
        preview([], model="my/model")
    with pytest.raises(InputError, match="num_frames"):
        preview([], num_frames=0)


@pytest.mark.parametrize("phrase", ["a piñata\non a rope", "猫", "long " * 200], ids=range(3))
def test_phrase_is_drawn_above_its_box(phrase):
    [frame] = preview([Track({0: (0.25, 0.5, 0.75, 0.75)}, phrase=phrase)], num_frames=1).frames
    assert find_color_bounds(frame, RED)[1] == 320 - 26


def test_cli_writes_gif_without_importing_torch(tmp_path):
    arguments = ["preview", "--scene", EXAMPLE, "--frames", "3", "-o", tmp_path / "boxes.gif"]
    command_line = [sys.executable, "-X", "importtime", "-m", "boxrt", *arguments]
    imports = subprocess.run(
        command_line, capture_output=True, text=True, check=True
    ).stderr.split()
    assert "numpy" in imports
    assert "torch" not in imports
    with Image.open(tmp_path / "boxes.gif") as gif:
        assert (gif.size, gif.n_frames, gif.info["duration"]) == ((640, 640), 3, 250)


@pytest.mark.parametrize("arguments", [["preview"], ["generate", "a ball", "--model", "shapes"]])
@pytest.mark.parametrize("input_name", ["scene file", "first frame"])
def test_input_is_not_overwritten_through_symlink(run_cli, tmp_path, arguments, input_name):
    scene, image_path = Scene.load(EXAMPLE).save(tmp_path / "scene.json"), tmp_path / "photo.gif"
    Image.new("RGB", (8, 8)).save(image_path)
    target = scene if input_name == "scene file" else image_path
    original_bytes, output = target.read_bytes(), tmp_path / "out.gif"
    output.symlink_to(target)
    exit_code, _, stderr = run_cli(
        *arguments, "--scene", scene, "--first-frame", image_path, "-o", output
    )
    assert (exit_code, target.read_bytes()) == (2, original_bytes)
    assert f"it is the {input_name}" in stderr


def test_pixel_key_outside_video_requires_canvas_or_first_frame():
    scene = Scene([{0: (10, 200, 210, 400), -1: (400, 100, 600, 300)}], "pixels")
    with pytest.raises(InputError, match="set the scene's canvas"):
        preview(scene, num_frames=2)
    assert len(preview(scene, Image.new("RGB", (256, 256)), num_frames=2).frames) == 2
