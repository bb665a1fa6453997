"""boxrt neither changes nor depends on its host program's global state."""

import logging
import os
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from itertools import product
from threading import Event

import numpy as np
import pytest
import torch
from transformers import PreTrainedModel
from transformers.utils import logging as transformers_logging

import boxrt
from boxrt.perception.pretrained import guard_model_load
from support.layouts import PROMPT, TRACKS, save_i2vgen, save_lora, save_lvd

IMAGE = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
OPTIONS = {"seed": 1, "width": 16, "height": 16, "num_frames": 2, "num_inference_steps": 2}
SAMPLERS = "ddim", "dpmsolver++", "lcm"
CONTROLS = ("adapter", None), ("adapter", IMAGE), ("phrase", None), ("drag", IMAGE)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The keywords that load each kind of model."""
    directory = tmp_path_factory.mktemp("models")
    lvd, i2vgen = save_lvd(directory / "lvd"), save_i2vgen(directory / "i2vgen")
    save_lora(i2vgen.unet, directory / "lora", target_modules=["conv_in", "to_q"])
    return {
        "shapes": {"model": "shapes"},
        "lvd": {"model": lvd.directory, "backend": "reference"},
        "i2vgen": {"model": i2vgen.directory, "lora": directory / "lora"},
    }


@contextmanager
def change_host_settings(default_dtype):
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(default_dtype)
        stack.enter_context(torch.device("meta"))
        stack.enter_context(torch.autocast("cpu", torch.bfloat16))
        stack.enter_context(torch.inference_mode())
        stack.enter_context(np.errstate(all="raise"))
        stack.enter_context(warnings.catch_warnings(action="error"))
        yield


def generate_outputs(model, cases):
    """Includes the latents, which show differences that rounding to uint8 would hide."""
    runtime, outputs = boxrt.load(**model, device="cpu"), []
    decode = runtime._runner.decode
    runtime._runner.decode = lambda latents: outputs.append(latents.numpy()) or decode(latents)
    for sampler, (control, image) in cases:
        options = OPTIONS | {"sampler": sampler, "control": control}
        outputs.append(runtime.generate(PROMPT, TRACKS[:1], image, **options).frames)
    return outputs


@pytest.mark.parametrize(
    ("name", "cases", "default_dtypes"),
    [
        ("shapes", list(product(SAMPLERS, CONTROLS)), [torch.float16]),
        ("shapes", list(zip(SAMPLERS, CONTROLS[1:], strict=True)), [torch.bfloat16, torch.float64]),
        ("lvd", [("dpmsolver++", CONTROLS[0])], [torch.bfloat16]),
        ("i2vgen", [("ddim", ("phrase", IMAGE))], [torch.bfloat16]),
    ],
)
def test_host_settings_do_not_change_the_video(models, name, cases, default_dtypes):
    expected = generate_outputs(models[name], cases)
    for default_dtype in default_dtypes:
        with change_host_settings(default_dtype):
            actual = generate_outputs(models[name], cases)
        np.testing.assert_equal(actual, expected)


def get_global_state():
    return {
        "default dtype": torch.get_default_dtype(),
        "register_parameter": torch.nn.Module.register_parameter,
        "initializer": torch.nn.init.kaiming_uniform_,
        "linspace": torch.linspace,
        "tie_weights": PreTrainedModel.tie_weights,
        "RNG": torch.get_rng_state().numpy().tobytes(),
        "log level": logging.getLogger("transformers").level,
        "progress bar hook": transformers_logging._tqdm_hook,
        "warnings filters": list(warnings.filters),
    }


@pytest.mark.parametrize("name", ["shapes", "i2vgen"])
def test_no_global_state_changes_while_a_layer_is_created(models, name):
    def record_changes(*_):
        state = observer.submit(get_global_state).result()
        changes.append({key for key in expected if state[key] != expected[key]})

    expected, environment, changes = get_global_state(), dict(os.environ), []
    with (
        ThreadPoolExecutor(1) as observer,
        torch.nn.modules.module.register_module_module_registration_hook(record_changes),
    ):
        boxrt.load(**models[name], device="cpu", dtype="bfloat16")
    assert set().union(*changes) == set()
    assert len(changes) > 100
    assert (get_global_state(), dict(os.environ)) == (expected, environment)


def test_failed_xformers_check_leaves_no_logging_filter():
    with pytest.raises(boxrt.BackendError):
        boxrt.load("shapes", device="cpu", attention="xformers")
    assert logging.getLogger("xformers").filters == []


def test_perception_load_silences_only_its_own_thread(monkeypatch):
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("transformers"), "handlers", [handler])
    warn = logging.getLogger("transformers.modeling_utils").warning
    with guard_model_load("detector", "name"), ThreadPoolExecutor(1) as host:
        warn("from the load")
        host.submit(warn, "from the host").result()
    warn("after the load")
    assert messages == ["from the host", "after the load"]


def test_perception_loads_do_not_overlap():
    started, order = Event(), []

    def load_second():
        started.set()
        with guard_model_load("detector", "second"):
            order.append("second")

    with ThreadPoolExecutor(1) as pool, guard_model_load("detector", "first"):
        second = pool.submit(load_second)
        started.wait()
        wait([second], 0.1)
        order.append("first")
    assert order == ["first", "second"]
