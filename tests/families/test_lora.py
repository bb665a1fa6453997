"""LoRAs as PEFT, diffusers and kohya save them, against PEFT's own unmerged layers."""

import json
import os
import shutil
from copy import deepcopy

import numpy as np
import peft
import pytest
import torch
from diffusers import LCMScheduler, TextToVideoSDPipeline
from diffusers.utils import convert_state_dict_to_diffusers
from safetensors.torch import load_file, save_file

import boxrt
from boxrt import InputError, ModelError
from boxrt.families.unet3d.checkpoint import Checkpoint
from boxrt.families.unet3d.lora import Lora
from boxrt.hub.weights_spec import WeightsSpec
from fidelity import compute_psnr
from support.layouts import PROMPT, SMALL_VIDEO, TRACKS, save_lora, save_lvd, save_plain

OPTIONS = SMALL_VIDEO | {"seed": 3}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    torch.manual_seed(0)
    return save_plain(tmp_path_factory.mktemp("base"))


def generate_frames(base, **kwargs):
    return boxrt.generate(PROMPT, model=base.directory, device="cpu", **OPTIONS | kwargs).frames


@pytest.fixture(scope="module")
def base_frames(base):
    return generate_frames(base)


def generate_with_diffusers(base, unet, scheduler, **settings):
    pipeline = TextToVideoSDPipeline(base.vae, base.text_encoder, base.tokenizer, unet, scheduler)
    generator = torch.Generator().manual_seed(3)
    return (255 * pipeline(PROMPT, generator=generator, **SMALL_VIDEO | settings).frames[0]).round()


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        ({}, None),
        ({"use_rslora": True, "rank_pattern": {"to_q": 4}}, 0.5),
        ({"use_dora": True}, 1),
        ({"init_lora_weights": "olora", "target_modules": ["to_v", "to_out.0"]}, 1),
    ],
    ids=["plain", "scaled", "dora", "olora"],
)
def test_merged_lora_matches_unmerged_lora(base, base_frames, tmp_path, config, scale):
    wrapped = save_lora(base.unet, tmp_path, **config)
    with peft.helpers.rescale_adapter_scale(wrapped, scale or 1):
        expected = generate_with_diffusers(base, wrapped.base_model.model, base.scheduler)
    state = torch.get_rng_state()
    assert compute_psnr(generate_frames(base, lora=tmp_path, lora_scale=scale), expected) > 50
    assert compute_psnr(base_frames, expected) < 40
    assert torch.equal(torch.get_rng_state(), state)


def test_lora_defaults_select_four_unguided_lcm_steps(base, tmp_path):
    unet = save_lora(base.unet, tmp_path).base_model.model
    few_steps = {"sampler": "lcm", "num_inference_steps": 4, "guidance_scale": 1}
    (tmp_path / "boxrt.json").write_text(json.dumps(few_steps))
    runtime = boxrt.load(base.directory, lora=tmp_path, device="cpu")
    assert runtime.defaults.model_dump(include=set(few_steps)) == few_steps
    # With one frame, the pipeline's later noise is laid out as boxrt's.
    video = runtime.generate(PROMPT, seed=3, width=24, height=16, num_frames=1)
    scheduler = LCMScheduler.from_config(base.scheduler.config, timestep_scaling=4.0)
    expected = generate_with_diffusers(
        base, unet, scheduler, num_inference_steps=4, guidance_scale=1, num_frames=1
    )
    assert compute_psnr(video.frames, expected) > 50


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_switching_loras_is_reproducible(base, tmp_path, device):
    def generate_with_lora(name, scale=None):
        lora = name and tmp_path / name
        options = OPTIONS | {"model": base.directory, "lora": lora, "lora_scale": scale}
        return boxrt.generate(PROMPT, device=device, **options).frames

    for name in "ab":
        save_lora(base.unet, tmp_path / name, target_modules=["to_v", "proj_out", "conv_shortcut"])
    plain, a, b, a_repeated, weaker = (
        generate_with_lora(*x) for x in ([None], "a", "b", "a", ("a", 0.5))
    )
    assert np.array_equal(a, a_repeated)
    assert np.array_equal(generate_with_lora(None), plain)
    assert all(compute_psnr(a, other) < 45 for other in (plain, b, weaker))

    generate_with_lora("a")
    shutil.copytree(tmp_path / "b", tmp_path / "a", dirs_exist_ok=True)  # preserves b's mtimes
    assert np.array_equal(generate_with_lora("a"), b)


def test_lora_does_not_target_adapter_layers(base, tmp_path):
    save_lora(base.unet, tmp_path / "lora", target_modules=["to_q", "to_v"])
    model = save_lvd(tmp_path / "lvd").directory
    videos = (
        boxrt.load(model, lora=lora, device="cpu").generate(PROMPT, TRACKS, **OPTIONS).frames
        for lora in (tmp_path / "lora", None)
    )
    assert compute_psnr(*videos) < 45


def test_pickled_lora_loads(base, tmp_path):
    unet = save_lora(base.unet, tmp_path, target_modules=["to_q"]).merge_and_unload()
    path = tmp_path / "adapter_model.safetensors"
    torch.save(load_file(path), path.with_suffix(".bin"))
    path.unlink()
    assert_merges_to(tmp_path, base, unet)


def create_lora(network, **config):
    """Return a random LoRA's tensors, with PEFT's unprefixed keys, and the merged network."""
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 2, "init_lora_weights": False} | config)
    wrapped = peft.get_peft_model(deepcopy(network), config)
    tensors = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
    tensors = {key.removeprefix("base_model.model."): x.clone() for key, x in tensors.items()}
    return tensors, wrapped.merge_and_unload()


def assert_merges_to(path, base, unet, text_encoder=None):
    actual = deepcopy(base.unet), deepcopy(base.text_encoder)
    Lora.find(path, None).merge_into(*actual)
    for network, expected in zip(actual, (unet, text_encoder or base.text_encoder), strict=True):
        torch.testing.assert_close(network.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("convert_keys", "config", "has_metadata"),
    [
        (dict, {"use_dora": True}, False),
        (convert_state_dict_to_diffusers, {}, False),
        (dict, {"lora_alpha": 7, "use_rslora": True}, True),
    ],
    ids=["peft-keys", "legacy-keys", "metadata"],
)
def test_diffusers_lora_file_is_merged(base, tmp_path, convert_keys, config, has_metadata):
    unet_config = config | {"target_modules": ["to_q", "to_out.0"]}
    text_config = config | {"target_modules": ["q_proj", "fc1"]}
    unet_tensors, unet = create_lora(base.unet, **unet_config)
    text_tensors, text_encoder = create_lora(base.text_encoder, **text_config)
    metadata = {
        "unet_lora_adapter_metadata": unet_config | {"r": 2},
        "text_encoder_lora_adapter_metadata": text_config | {"r": 2},
    }
    TextToVideoSDPipeline.save_lora_weights(
        tmp_path,
        convert_keys(unet_tensors),
        convert_keys(text_tensors),
        **metadata if has_metadata else {},
    )
    assert_merges_to(tmp_path, base, unet, text_encoder)


def convert_to_kohya(prefix, tensors, get_alpha):
    converted = {}
    for key, tensor in tensors.items():
        layer, factor, _ = key.rsplit(".", 2)
        name = prefix + layer.removeprefix("text_model.").replace(".", "_")
        converted[f"{name}.{'lora_down' if factor == 'lora_A' else 'lora_up'}.weight"] = tensor
        converted[f"{name}.alpha"] = torch.tensor(get_alpha(layer))
    return converted


def test_kohya_lora_file_is_merged_with_each_layers_rank_and_alpha(base, tmp_path):
    unet_tensors, unet = create_lora(
        base.unet,
        target_modules=["to_q", "proj_in", "conv_shortcut", "time_emb_proj", "conv1.2"],
        lora_alpha=0.5,
        rank_pattern={"proj_in": 4},
        alpha_pattern={"to_q": 3},
    )
    text_tensors, text_encoder = create_lora(base.text_encoder, target_modules=["k_proj"])
    tensors = convert_to_kohya("lora_unet_", unet_tensors, lambda x: 3 if "to_q" in x else 0.5)
    tensors |= convert_to_kohya("lora_te_text_model_", text_tensors, lambda _: 2)
    save_file(tensors, path := tmp_path / "style.safetensors")
    (tmp_path / "boxrt.json").write_text("unrelated")
    model = Checkpoint.find(base.directory, lora=path).load(torch.float32)
    torch.testing.assert_close(model.unet.state_dict(), unet.state_dict())
    torch.testing.assert_close(model.text_encoder.state_dict(), text_encoder.state_dict())


def test_path_of_peft_weights_uses_the_adjacent_config(base, tmp_path):
    unet = save_lora(base.unet, tmp_path, target_modules=["to_q"]).merge_and_unload()
    assert_merges_to(tmp_path / "adapter_model.safetensors", base, unet)


def test_rewritten_lora_file_changes_the_cache_key(tmp_path):
    path = tmp_path / "style.safetensors"
    path.touch()
    key = (weights := WeightsSpec("shapes", lora=path)).compute_cache_key()
    os.utime(path, (0, 0))
    assert weights.compute_cache_key() != key


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"lora_unet_conv_in.hada_w1_a": (2, 2)}, "is a LyCORIS LoHa"),
        ({"lora_unet_conv_in.dora_scale": (2,)}, "is a DoRA in kohya's format"),
        ({"base_model.model.conv_in.lora_A.weight": (2, 2)}, "without its adapter_config.json"),
        ({"conv_in.weight": (2, 2)}, "not in diffusers' or kohya's format: it has conv_in.weight"),
        ({"transformer.to_q.lora_A.weight": (2, 2)}, "has no layer transformer.to_q"),
        ({"unet.conv_in.lora_B.weight": (2, 2, 1, 1)}, "1 missing"),
        ({"conv_in.lora_A.weight": (2, 1), "conv_in.lora_B.weight": (1, 2)}, "does not fit"),
        ({}, "has no tensors"),
    ],
)
def test_incompatible_lora_file_is_rejected(base, tmp_path, shapes, message):
    path = tmp_path / "style.safetensors"
    save_file({key: torch.zeros(shape) for key, shape in shapes.items()}, path)
    with pytest.raises(ModelError, match=message):
        Lora.find(path, None).merge_into(deepcopy(base.unet), base.text_encoder)


def test_ambiguous_or_missing_lora_file_is_rejected(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.safetensors").touch()
    with pytest.raises(ModelError, match=r"2 \.safetensors files; name one, such as a\."):
        Lora.find(tmp_path, None)
    with pytest.raises(ModelError, match=r"has no file c\.safetensors"):
        Lora.find(tmp_path / "c.safetensors", None)


def edit_config(**changes):
    def edit(directory):
        path = directory / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def remove_one_tensor(directory):
    tensors = {
        key: x.clone() for key, x in load_file(directory / "adapter_model.safetensors").items()
    }
    tensors.popitem()
    save_file(tensors, directory / "adapter_model.safetensors")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (remove_one_tensor, "1 missing"),
        (edit_config(target_modules=["to_q"]), "unexpected"),
        (edit_config(target_modules=["q_proj"]), "cannot read the target layers"),
        (edit_config(lora_alpha=None), "cannot read the target layers"),
        (edit_config(r=3), "does not fit"),
        (edit_config(peft_type="IA3"), "merges only 'LORA'"),
        (lambda directory: (directory / "adapter_config.json").unlink(), "is not a PEFT LoRA"),
        (
            lambda directory: (directory / "adapter_model.safetensors").write_text("?"),
            "cannot read",
        ),
    ],
)
def test_incompatible_or_corrupt_lora_is_rejected(base, tmp_path, corrupt, message):
    save_lora(base.unet, tmp_path, target_modules=["to_q", "to_v"])
    corrupt(tmp_path)
    with pytest.raises(ModelError, match=message):
        Lora.find(tmp_path, None).merge_into(deepcopy(base.unet), base.text_encoder)


def test_lora_config_cannot_import_code(base, tmp_path, monkeypatch):
    unet = save_lora(base.unet, tmp_path, target_modules=["to_q"]).merge_and_unload()
    (tmp_path / "payload.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    edit_config(megatron_config={"size": 1}, megatron_core="payload")(tmp_path)
    assert_merges_to(tmp_path, base, unet)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"lora": ["a", "b"]}, "lora: .* pass one name"),
        ({"lora": ""}, "lora: got ''"),
        ({"lora_scale": 0.5}, "no effect with no lora"),
        ({"lora": "mcm-laion", "lora_scale": float("nan")}, "lora_scale: got nan"),
    ],
)
def test_invalid_lora_argument_is_rejected(base, kwargs, message):
    with pytest.raises(InputError, match=message):
        generate_frames(base, **kwargs)
