"""Definitions that have one source must agree with everything derived from them."""

from importlib import import_module

import numpy as np
import pytest
import typer.main

import boxrt
from boxrt.bundle.tensor_names import INPUT_NAMES, serialize_inputs
from boxrt.cli.commands import app
from boxrt.families.unet3d.conditioning import ConditioningInputs
from boxrt.generation_config import GenerationConfig
from boxrt.options import OPTION_TYPES


def test_every_option_is_a_flag_of_generate():
    parameters = typer.main.get_command(app).commands["generate"].params
    flags = {flag for parameter in parameters for flag in parameter.opts}
    assert {f"--{name.replace('_', '-')}" for name in OPTION_TYPES} <= flags
    assert {"--steps", "--guidance", "--frames"} <= flags


def test_every_model_default_is_an_option_or_a_property_of_the_model():
    properties = {"version", "other_sizes", "tracker", "auto_control", "hard_interpolation"}
    properties |= {"drag_interval", "max_reference_steps"}
    assert GenerationConfig.model_fields.keys() - OPTION_TYPES.keys() == properties


def test_bundle_input_without_a_stored_name_is_an_error():
    assert INPUT_NAMES.keys() <= set(ConditioningInputs._fields)
    with pytest.raises(KeyError, match="first_frame"):
        serialize_inputs({"first_frame": None})


def test_preview_draws_the_boxes_that_generation_uses(shapes, monkeypatch):
    drawn, module = [], import_module("boxrt.request.preview")
    monkeypatch.setattr(module, "draw_boxes", lambda frames, boxes: drawn.append(boxes.boxes))
    tracks = [boxrt.Track({0: (0.3, 0.1, 0.5, 0.4), -1: (0.5, 0.5, 0.7, 0.9)}, phrase="a ball")]
    arguments = boxrt.Scene(tracks, margin=0.1), np.zeros((8, 16, 3), np.uint8)
    for model, control in ("shapes", "auto"), ("modelscope", "phrase"):
        boxrt.preview(*arguments, model=model, num_frames=3)
        video = shapes.generate(
            "a ball", *arguments, control=control, num_frames=3, num_inference_steps=1
        )
        assert np.array_equal(drawn[-1], video.boxes.boxes)
    assert not np.array_equal(*drawn)


def test_validate_request_raises_without_generating(shapes, monkeypatch):
    monkeypatch.setattr(shapes._runner, "prepare", None)
    shapes.validate_request(boxrt.Request("a ball"))
    with pytest.raises(boxrt.InputError, match="multiple of 8"):
        shapes.validate_request(boxrt.Request("a ball", width=20))
