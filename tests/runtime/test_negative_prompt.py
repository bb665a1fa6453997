"""A model's default negative prompt, in Python and on the command line."""

import numpy as np
import pytest

from fidelity import decode_webp

OPTIONS = {"seed": 1, "num_frames": 2, "num_inference_steps": 2, "width": 16, "height": 16}


def generate_frames(runtime, **options):
    return runtime.generate("a red ball", **OPTIONS | options).frames


@pytest.mark.parametrize(
    ("options", "effective"),
    [
        ({}, "blue"),
        ({"negative_prompt": None}, "blue"),
        ({"negative_prompt": ""}, ""),
        ({"negative_prompt": "green"}, "green"),
    ],
)
def test_default_applies_unless_overridden(negative_prompt_runtime, shapes, options, effective):
    actual = generate_frames(negative_prompt_runtime, **options)
    for candidate in "", "blue", "green":
        expected = generate_frames(shapes, negative_prompt=candidate)
        assert np.array_equal(actual, expected) == (candidate == effective)


def test_guidance_1_drops_the_default(negative_prompt_runtime, shapes):
    actual = generate_frames(negative_prompt_runtime, guidance_scale=1)
    assert np.array_equal(actual, generate_frames(shapes, guidance_scale=1))


@pytest.mark.parametrize(("flags", "effective"), [([], "blue"), (["--negative-prompt", ""], "")])
def test_cli_applies_and_disables_the_default(
    run_cli, negative_prompt_runtime, shapes, tmp_path, flags, effective
):
    output = tmp_path / "video.webp"
    model = "--model", negative_prompt_runtime.model, "--device", "cpu"
    options = "--seed", 1, "--frames", 2, "--steps", 2, "--width", 16, "--height", 16
    assert run_cli("generate", "a red ball", *model, *options, *flags, "-o", output)[0] == 0
    expected = generate_frames(shapes, negative_prompt=effective)
    assert np.array_equal(decode_webp(output.read_bytes()), expected)
