"""The LVD layout against a sampler written on diffusers' GLIGEN classes."""

import logging
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers import DPMSolverMultistepScheduler, UNet3DConditionModel
from safetensors.torch import load_file, save_file

import boxrt
from boxrt import InputError, ModelError, Request, Scene, Track
from boxrt.families.unet3d.lvd import attach_lvd
from boxrt.runtime.prepared_request import prepare_request
from boxrt.serve.schemas import VideoRequest
from boxrt.serve.settings import Settings
from boxrt_export.bundle_builder import create_bundle_preprocessor
from boxrt_export.config import ExportConfig
from fidelity import compute_psnr, decode_webp
from random_model import create_random_unet
from support.kernels import compute_kernel_error
from support.layouts import PROMPT, SMALL_VIDEO, TRACKS, UNET, add_lvd, save_control, save_lvd

OPTIONS = SMALL_VIDEO | {"sampler": "dpmsolver++", "seed": 3}
# The tracks' boxes on three frames, with no margin. The block has no area on the first.
BOXES = [
    [(0.1, 0.2, 0.4, 0.6)],
    [(0.3, 0.15, 0.65, 0.55), (0, 0.5, 0.3, 0.9)],
    [(0.5, 0.1, 0.9, 0.5), (0.2, 0.5, 0.6, 0.9)],
]


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    torch.manual_seed(0)
    return save_lvd(tmp_path_factory.mktemp("lvd"))


@pytest.fixture(scope="module")
def runtime(saved_model):
    return boxrt.load(saved_model.directory, device="cpu")


@torch.no_grad()
def run_oracle(model, adapter_steps):
    def encode(texts, **padding):
        return model.text_encoder(**model.tokenizer(texts, return_tensors="pt", **padding))

    text = model.text_encoder(
        model.tokenizer(["", PROMPT], padding="max_length", return_tensors="pt").input_ids
    )[0]
    boxes, masks, phrases = (torch.zeros(2, 3, 30, *rest) for rest in ([4], [], [64]))
    for frame, present in enumerate(BOXES):
        names = [track.phrase for track in TRACKS[: len(present)]]
        boxes[:, frame, : len(names)] = torch.tensor(present)
        phrases[:, frame, : len(names)] = encode(names, padding=True).pooler_output
        masks[1, frame, : len(names)] = 1
    objects = model.unet.position_net(*(x.flatten(0, 1) for x in (boxes, masks, phrases)))

    scheduler = DPMSolverMultistepScheduler.from_pretrained(model.directory / "scheduler")
    scheduler.set_timesteps(5)
    latents = torch.randn(1, 4, 3, 2, 3, generator=torch.Generator().manual_seed(3))
    for step, timestep in enumerate(scheduler.timesteps):
        gligen = {"gligen": {"objs": objects}} if step < adapter_steps else None
        prediction = model.unet(
            torch.cat([latents] * 2), timestep, text, cross_attention_kwargs=gligen
        )[0]
        latents = scheduler.step(
            prediction[:1] + 9 * (prediction[1:] - prediction[:1]), timestep, latents
        ).prev_sample
    pixels = model.vae.decode(latents[0].transpose(0, 1) / model.vae.config.scaling_factor).sample
    return ((pixels + 1) * 127.5).round().clamp(0, 255).permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize(
    ("backend", "device"),
    [("torch", "cpu"), ("reference", "cpu"), pytest.param("triton", "cuda", marks=pytest.mark.gpu)],
)
def test_video_matches_the_oracle(saved_model, backend, device, disable_tf32):
    runtime = boxrt.load(saved_model.directory, backend=backend, device=device, dtype="float32")
    video = runtime.generate(PROMPT, TRACKS, **OPTIONS)
    assert video.control == "adapter"
    assert compute_psnr(video.frames, run_oracle(saved_model, adapter_steps=2)) > 55
    assert all(
        compute_psnr(video.frames, run_oracle(saved_model, step_count)) < 45
        for step_count in (1, 3)
    )
    assert (
        compute_psnr(
            runtime.generate(PROMPT, **OPTIONS).frames, run_oracle(saved_model, adapter_steps=0)
        )
        > 55
    )


@pytest.mark.parametrize(("fraction", "adapter_steps"), [(0.01, 1), (0.7, 3), (1, 5)])
def test_adapter_step_fraction_matches_the_oracle(saved_model, runtime, fraction, adapter_steps):
    video = runtime.generate(PROMPT, TRACKS, adapter_step_fraction=fraction, **OPTIONS)
    assert compute_psnr(video.frames, run_oracle(saved_model, adapter_steps)) > 55


def test_adapter_step_count_tolerates_floating_point_error(runtime):
    request = Request(PROMPT, TRACKS, num_inference_steps=50, adapter_step_fraction=0.58)
    assert prepare_request(runtime.preprocessor, request).inputs.windows["adapter"].steps == range(
        29
    )


def test_boxrt_json_sets_the_default_adapter_step_fraction(saved_model, runtime, tmp_path):
    directory = shutil.copytree(saved_model.directory, tmp_path / "model")
    (directory / "boxrt.json").write_text('{"adapter_step_fraction": 1}')
    video = boxrt.load(directory, device="cpu").generate(PROMPT, TRACKS, **OPTIONS)
    assert compute_psnr(video.frames, run_oracle(saved_model, adapter_steps=5)) > 55
    assert runtime.defaults.adapter_step_fraction == 0.4


def test_bundle_preprocessor_keeps_the_lvd_defaults(runtime):
    overrides = {"negative_prompt": "blue", "adapter_step_fraction": 0.7}
    descriptor = replace(runtime.descriptor, defaults=runtime.defaults.model_copy(update=overrides))
    preprocessor = replace(runtime.preprocessor, descriptor=descriptor)
    export_config = ExportConfig.create("onnx", {"guidance_scale": 1})
    assert (
        create_bundle_preprocessor(preprocessor, export_config).defaults.model_dump(
            include=set(overrides)
        )
        == overrides
    )


def test_cli_and_server_pass_adapter_step_fraction(saved_model, runtime, run_cli, tmp_path):
    expected = runtime.generate(PROMPT, TRACKS, adapter_step_fraction=1, **OPTIONS).frames
    options, scene = OPTIONS | {"adapter_step_fraction": 1}, Scene(TRACKS).to_json()

    (tmp_path / "scene.json").write_text(scene)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += "--model", saved_model.directory, "--device", "cpu", "--scene", tmp_path / "scene.json"
    assert run_cli("generate", PROMPT, *flags, "-o", tmp_path / "video.webp")[0] == 0
    assert np.array_equal(decode_webp((tmp_path / "video.webp").read_bytes()), expected)

    size = f"{options.pop('width')}x{options.pop('height')}"
    video_request = VideoRequest(prompt=PROMPT, size=size, **options)
    video = runtime.generate(PROMPT, TRACKS, **video_request.options(runtime.defaults, Settings()))
    assert np.array_equal(video.frames, expected)


@pytest.mark.parametrize(
    ("tracks", "control", "reason"), [(None, "auto", "no boxes"), (TRACKS, "phrase", "'phrase'")]
)
def test_adapter_step_fraction_is_rejected_if_the_adapter_is_unused(
    runtime, tracks, control, reason
):
    with pytest.raises(InputError, match=f"adapter_step_fraction: .*{reason}"):
        runtime.generate(PROMPT, tracks, control=control, adapter_step_fraction=0.4, **OPTIONS)


def test_kernel_step_matches_reference(saved_model, disable_tf32):
    assert compute_kernel_error(saved_model.directory, "adapter") < 1e-4


def test_parameter_counts_match_the_published_model():
    with torch.device("meta"):
        published, unet = add_lvd(UNet3DConditionModel()), UNet3DConditionModel()
        base = set(unet.state_dict())
        _, modules = attach_lvd(unet, 1024)
    adapter = {
        f"{name}.{key}": x for name, m in modules.items() for key, x in m.state_dict().items()
    }
    assert adapter.keys() == published.state_dict().keys() - base
    assert (len(adapter), sum(x.numel() for x in adapter.values())) == (280, 212_559_776)
    assert (len(base), published.num_parameters() - 212_559_776) == (1480, 1_411_233_860)


@pytest.mark.parametrize(
    "save_options", [{}, {"max_shard_size": "1MB"}, {"safe_serialization": False}], ids=str
)
def test_every_weights_format_loads_without_warnings(
    runtime, tmp_path, caplog, monkeypatch, save_options
):
    directory = save_lvd(tmp_path, **save_options).directory
    monkeypatch.setattr(logging.getLogger("diffusers"), "propagate", True)
    videos = (
        x.generate(PROMPT, TRACKS, **OPTIONS)
        for x in (boxrt.load(directory, device="cpu"), runtime)
    )
    assert np.array_equal(*(video.frames for video in videos))
    assert [x.message for x in caplog.records if x.name.startswith("diffusers")] == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.pop("position_net.null_position_feature"), "1 missing"),
        (lambda x: x.update({"position_net.stray": torch.ones(1)}), "1 unexpected"),
        (lambda x: x.update(stray=torch.ones(1)), "1 unexpected"),
        (lambda x: x.pop("conv_in.bias"), "1 missing"),
    ],
)
def test_keys_are_strict(tmp_path, change, message):
    path = save_lvd(tmp_path).directory / "unet/diffusion_pytorch_model.safetensors"
    tensors = {key: x.clone() for key, x in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})
    with pytest.raises(ModelError, match=message):
        boxrt.load(tmp_path, device="cpu")


def test_prompt_is_the_default_phrase_of_a_single_track(runtime):
    def generate_frames(phrase):
        return runtime.generate(PROMPT, [Track(TRACKS[0].keys, phrase=phrase)], **OPTIONS).frames

    assert np.array_equal(generate_frames(None), generate_frames(PROMPT))
    assert compute_psnr(generate_frames(None), generate_frames("a green diamond")) < 55


def test_requests_with_different_object_counts_share_a_batch(runtime):
    requests = [Request(PROMPT, tracks, **OPTIONS) for tracks in (TRACKS[:1], TRACKS * 15, None)]
    for video, request in zip(runtime.generate_batch(requests), requests, strict=True):
        assert compute_psnr(video.frames, runtime.generate_batch([request])[0].frames) > 55


def test_boxes_affect_a_single_step_generation(runtime):
    options = OPTIONS | {"num_inference_steps": 1}
    with_boxes, without = (runtime.generate(PROMPT, x, **options).frames for x in (TRACKS, None))
    assert compute_psnr(with_boxes, without) < 45


@pytest.mark.parametrize(
    ("tracks", "message"),
    [
        (TRACKS * 16, "32 objects, .* has 30 slots"),
        ([TRACKS[0], TRACKS[1].keys], r"adapter: tracks\[1\] has no phrase"),
        ([Track(TRACKS[0].keys, phrase="red " * 80)], r"tracks\[0\]: phrase: it is 80 tokens long"),
    ],
)
def test_unsupported_tracks_are_rejected(runtime, tracks, message):
    with pytest.raises(InputError, match=message):
        runtime.generate(PROMPT, tracks, **OPTIONS)


def test_boximator_module_replaces_the_lvd_adapter(saved_model, tmp_path):
    save_control(create_random_unet(None, **UNET)[0], tmp_path)
    runtime = boxrt.load(saved_model.directory, adapter=tmp_path, device="cpu")
    assert runtime.generate(PROMPT, [x.keys for x in TRACKS], **OPTIONS).control == "adapter"
