"""Loading from directories."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import UNet3DConditionModel
from safetensors.torch import load_file, save_file

import boxrt
from boxrt import InputError, ModelError
from boxrt.families.unet3d.boximator import attach_control
from boxrt.hub.repository import Repository
from boxrt.hub.weights import select_weights
from support.unets import CONTROL, TWO_LEVELS, StepCase

BOX = [{0: (0.1, 0.1, 0.4, 0.4), -1: (0.5, 0.5, 0.9, 0.9)}]
UNET = "unet/diffusion_pytorch_model.safetensors"
WEIGHTS = [UNET, "vae/diffusion_pytorch_model.safetensors", "text_encoder/model.safetensors"]
MODULE = "boximator/model.safetensors"


def generate_frames(runtime):
    options = {"seed": 0, "num_frames": 2, "num_inference_steps": 2, "width": 16, "height": 16}
    return runtime.generate("a red ball", BOX, **options).frames


def load_on_cpu(*args, **kwargs):
    return boxrt.load(*args, device="cpu", **kwargs)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


def convert_to_pickle(path):
    stem = "pytorch_model" if path.stem == "model" else path.stem
    torch.save(load_file(path), target := path.with_name(f"{stem}.bin"))
    path.unlink()
    return target


def test_pickled_weights_load(model_directory, shapes):
    for name in WEIGHTS:
        convert_to_pickle(model_directory / name)
    assert np.array_equal(generate_frames(load_on_cpu(model_directory)), generate_frames(shapes))


def test_fp16_variants_and_shards_load(model_directory, shapes):
    unet = UNet3DConditionModel.from_pretrained(model_directory / "unet")
    unet.save_pretrained(model_directory / "shards", variant="fp16", max_shard_size="5MB")
    shutil.rmtree(model_directory / "unet")
    (model_directory / "shards").rename(model_directory / "unet")
    for path in (model_directory / name for name in WEIGHTS[1:]):
        path.rename(path.with_suffix(".fp16.safetensors"))
    assert np.array_equal(generate_frames(load_on_cpu(model_directory)), generate_frames(shapes))


def test_files_that_the_index_does_not_list_are_ignored(model_directory, shapes):
    directory, name = model_directory / "vae", "diffusion_pytorch_model"
    tensors = load_file(directory / f"{name}.safetensors")
    shard = (directory / f"{name}.safetensors").rename(directory / f"{name}-1-of-1.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, shard.name)}
    (directory / f"{name}.safetensors.index.json").write_text(json.dumps(index))
    stale_tensors = {key: torch.zeros_like(tensor) for key, tensor in tensors.items()}
    save_file(stale_tensors, directory / f"{name}-2-of-2.safetensors")
    assert np.array_equal(generate_frames(load_on_cpu(model_directory)), generate_frames(shapes))


def test_legacy_key_names_load(model_directory, shapes):
    def use_legacy_attention_keys(tensors):
        for new, old in {
            "to_q": "query",
            "to_k": "key",
            "to_v": "value",
            "to_out.0": "proj_attn",
        }.items():
            for key in [key for key in tensors if f".{new}." in key]:
                tensors[key.replace(new, old)] = tensors.pop(key)

    def use_legacy_text_keys(tensors):
        for key in list(tensors):
            tensors["text_model." + key.removeprefix("text_model.")] = tensors.pop(key)
        tensors["text_model.embeddings.position_ids"] = torch.arange(24)[None]

    edit_tensors(model_directory / WEIGHTS[1], use_legacy_attention_keys)
    edit_tensors(model_directory / WEIGHTS[2], use_legacy_text_keys)
    assert np.array_equal(generate_frames(load_on_cpu(model_directory)), generate_frames(shapes))


def test_other_scheduler_config_runs_as_unclipped_ddim(model_directory, shapes):
    path = model_directory / "scheduler/scheduler_config.json"
    config = json.loads(path.read_text()) | {
        "_class_name": "DPMSolverMultistepScheduler",
        "solver_order": 2,
    }
    del config["clip_sample"]
    path.write_text(json.dumps(config))
    assert np.array_equal(generate_frames(load_on_cpu(model_directory)), generate_frames(shapes))


@pytest.mark.parametrize("name", WEIGHTS)
def test_pickle_cannot_execute_code(model_directory, tmp_path, name):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"weight": Payload()}, convert_to_pickle(model_directory / name))
    with pytest.raises(ModelError, match=f"cannot read {name.partition('/')[0]}"):
        load_on_cpu(model_directory)
    assert not (tmp_path / "ran").exists()


def test_custom_model_code_is_rejected(model_directory):
    edit_json(model_directory / "model_index.json", unet=["my_unet", "UNet3DConditionModel"])
    with pytest.raises(ModelError, match="never runs code"):
        load_on_cpu(model_directory)


@pytest.mark.parametrize("name", [*WEIGHTS, MODULE])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.popitem(), "1 missing"),
        (
            lambda tensors: tensors.update(stray=torch.ones(1)),
            r"1 unexpected \(the first is stray\)",
        ),
    ],
    ids=["missing", "unexpected"],
)
def test_keys_are_strict(model_directory, name, change, message):
    edit_tensors(model_directory / name, change)
    with pytest.raises(ModelError, match=message):
        load_on_cpu(model_directory)


@pytest.mark.parametrize(
    "name", [*WEIGHTS, MODULE, "boxrt.json", "unet/config.json", "boximator/config.json"]
)
def test_truncated_file_is_a_model_error(model_directory, name):
    (model_directory / name).write_bytes((model_directory / name).read_bytes()[:40])
    with pytest.raises(ModelError, match="cannot read"):
        load_on_cpu(model_directory)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model_index.json", "lacks model_index.json"),
        (UNET, "no .safetensors or .bin weights in unet/"),
        (MODULE, "no complete control module"),
        ("tokenizer/tokenizer.json", "tokenizer"),
    ],
)
def test_missing_file_is_reported(model_directory, name, message):
    (model_directory / name).unlink()
    with pytest.raises(ModelError, match=message):
        load_on_cpu(model_directory)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("boxrt.json", {"version": 2}, "version: .*got 2"),
        ("scheduler/scheduler_config.json", {"prediction_type": "flow"}, "flow"),
        ("scheduler/scheduler_config.json", {"timestep_spacing": "karras"}, "karras"),
        ("boxrt.json", {"steps": 2}, "steps"),
        ("boxrt.json", {"adapter_step_fraction": 0.5}, "has no LVD adapter"),
        ("boximator/config.json", {"version": 2}, "version: .*got 2"),
        ("boximator/config.json", {"token_dim": 64}, r"does not fit.*\[128\].*\[64\]"),
    ],
)
def test_invalid_setting_is_reported(model_directory, name, changes, message):
    edit_json(model_directory / name, **changes)
    with pytest.raises(ModelError, match=message):
        load_on_cpu(model_directory)


def test_missing_tokenizer_has_no_fallback(model_directory):
    shutil.rmtree(model_directory / "tokenizer")
    with pytest.raises(ModelError, match="lacks tokenizer/"):
        load_on_cpu(model_directory)


def test_scheduler_without_a_noise_schedule_is_rejected(model_directory):
    (model_directory / "scheduler/scheduler_config.json").write_text('{"_class_name": "FlowMatch"}')
    with pytest.raises(ModelError, match="FlowMatch has no noise schedule"):
        load_on_cpu(model_directory)


@pytest.mark.parametrize(("is_old_run", "expected"), [(False, [666, 333]), (True, [999, 500])])
def test_leading_spacing_applies_except_in_an_old_training_run(
    model_directory, is_old_run, expected
):
    edit_json(model_directory / "scheduler/scheduler_config.json", timestep_spacing="leading")
    if is_old_run:
        (model_directory / "training.json").write_text("{}")
    assert (
        load_on_cpu(model_directory)
        .preprocessor.noise_schedule.create_solver("dpmsolver++", 2)
        .timesteps.tolist()
        == expected
    )


def test_model_without_boxrt_json_uses_the_paper_defaults(model_directory):
    (model_directory / "boxrt.json").unlink()
    assert load_on_cpu(model_directory).defaults.model_dump(exclude={"version"}) == {
        "width": 256,
        "height": 256,
        "num_frames": 16,
        "fps": 4,
        "sampler": "ddim",
        "num_inference_steps": 50,
        "guidance_scale": 9,
        "negative_prompt": "",
        "phrase_share": 0.1,
        "adapter_step_fraction": None,
        "other_sizes": (),
        "auto_control": ("adapter", "drag", "phrase"),
        "tracker": None,
        "hard_interpolation": False,
        "drag_interval": (0.09, 0.25),
        "max_reference_steps": None,
    }


def test_adapter_adds_control_to_a_base_model(model_directory, tmp_path, shapes):
    adapter = (model_directory / "boximator").rename(tmp_path / "adapter")
    with pytest.raises(InputError, match="has no control module"):
        generate_frames(load_on_cpu(model_directory))
    for source in (adapter, "shapes"):
        assert np.array_equal(
            generate_frames(load_on_cpu(model_directory, adapter=source)), generate_frames(shapes)
        )


def test_adapter_overrides_the_included_module(model_directory, shapes):
    edit_tensors(model_directory / MODULE, lambda tensors: tensors["box_encoder.null"].add_(1))
    assert not np.array_equal(
        generate_frames(load_on_cpu("shapes", adapter=model_directory)), generate_frames(shapes)
    )


def test_loaded_model_does_not_depend_on_its_files(model_directory):
    runtime = load_on_cpu(model_directory, dtype="float16")
    before = generate_frames(runtime)
    for name in [*WEIGHTS, MODULE]:
        with (model_directory / name).open("r+b") as file:
            file.write(bytes((model_directory / name).stat().st_size))
    assert np.array_equal(generate_frames(runtime), before)


def test_newly_attached_module_does_not_change_the_output():
    plain = StepCase.create_random(TWO_LEVELS, (2, 4, 4), control=None)
    before = plain.run_reference()
    attach_control(plain.unet, CONTROL)
    with_boxes = plain.conditioning._replace(box_tokens=torch.randn(2, 2, 8, CONTROL.token_dim))
    assert torch.equal(replace(plain, conditioning=with_boxes).run_reference(), before)


@pytest.mark.parametrize(
    ("suffixes", "prefer_fp16", "expected"),
    [
        (["safetensors", "fp16.safetensors", "bin", "fp16.bin"], True, "fp16.safetensors"),
        (["safetensors", "fp16.safetensors", "bin", "fp16.bin"], False, "safetensors"),
        (["safetensors", "fp16.bin", "non_ema.safetensors"], True, "safetensors"),
        (["bin", "fp16.bin"], True, "fp16.bin"),
    ],
)
def test_one_weights_variant_is_selected(suffixes, prefer_fp16, expected):
    repository = Repository("test", frozenset(f"vae/model.{suffix}" for suffix in suffixes), None)
    assert select_weights(repository, "vae", prefer_fp16=prefer_fp16).files == [
        f"vae/model.{expected}"
    ]
