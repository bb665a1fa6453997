import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest
import torch

import boxrt
from boxrt import BackendError, Cancelled, GenerationError, InputError, Request
from boxrt.families.unet3d import vae
from fidelity import compute_psnr

BOX = [{0: (0.1, 0.1, 0.4, 0.4), -1: (0.5, 0.5, 0.9, 0.9)}]
FAST_OPTIONS = {"num_inference_steps": 3, "num_frames": 4, "width": 16, "height": 16}
IMAGE = np.tile(np.arange(64, dtype=np.uint8)[:, None, None] * 3, (1, 64, 3))


def record_steps(runtime, monkeypatch):
    """Record the latents and conditioning that the backend receives at each step."""
    recorded, prepare = [], runtime._runner._backend.prepare

    def record_prepare(conditioning, step_parameters):
        denoise = prepare(conditioning, step_parameters)
        return lambda x, step: recorded.append((x.clone(), conditioning)) or denoise(x, step)

    monkeypatch.setattr(runtime._runner._backend, "prepare", record_prepare)
    return recorded


def test_mixed_batch_matches_unbatched_generation(shapes, monkeypatch):
    requests = [
        Request("a red ball", BOX, seed=1, control="adapter", **FAST_OPTIONS),
        Request("a blue block", seed=2, **FAST_OPTIONS | {"width": 40, "height": 24}),
        Request(
            "a cyan diamond",
            None,
            IMAGE,
            seed=3,
            guidance_scale=4,
            negative_prompt="red",
            **FAST_OPTIONS,
        ),
        Request("a red ball", BOX, seed=4, guidance_scale=1, control="adapter", **FAST_OPTIONS),
        Request("a green ball", [{2: (0.5, 0.1, 0.8, 0.4)}, *BOX], seed=5, **FAST_OPTIONS),
    ]
    unbatched = [shapes.generate_batch([request])[0] for request in requests]
    recorded = record_steps(shapes, monkeypatch)
    for batched, expected in zip(shapes.generate_batch(requests), unbatched, strict=True):
        assert compute_psnr(batched.frames, expected.frames) > 60
    assert [(len(x), len(conditioning.text)) for x, conditioning in recorded[::3]] == [
        (3, 6),
        (1, 2),
        (1, 1),
    ]


def test_random_seed_is_reported_and_reproduces_the_video(shapes):
    state = torch.get_rng_state()
    first, second = (shapes.generate("a red ball", BOX, **FAST_OPTIONS) for _ in range(2))
    assert not np.array_equal(first.frames, second.frames)
    assert np.array_equal(
        shapes.generate("a red ball", BOX, seed=first.seed, **FAST_OPTIONS).frames, first.frames
    )
    assert torch.equal(torch.get_rng_state(), state)


def test_video_has_its_generation_metadata(shapes):
    video = shapes.generate("a red ball", BOX, seed=0, num_inference_steps=1)
    assert (video.frames.shape, video.frames.dtype) == ((16, 64, 64, 3), np.uint8)
    assert (video.fps, video.seed, video.control) == (8, 0, "adapter")
    plain = shapes.generate("a red ball", [], fps=24, **FAST_OPTIONS)
    assert (plain.fps, plain.control, plain.boxes) == (24, None, None)


def test_latents_argument_sets_the_size_and_is_not_modified(shapes):
    latents = torch.randn(1, 8, 3, 5, 9)
    before = latents.clone()
    video = shapes.generate("a red ball", BOX, IMAGE, latents=latents, num_inference_steps=2)
    assert video.frames.shape == (3, 40, 72, 3)
    assert torch.equal(latents, before)


@pytest.mark.parametrize(("frames", "width"), [(1, 384), (17, 8), (48, 8)])
def test_any_size_that_the_vae_supports_generates(shapes, frames, width):
    boxes = [{0: (0.1, 0.1, 0.4, 0.4)}]
    video = shapes.generate(
        "a ball", boxes, num_frames=frames, width=width, height=216, num_inference_steps=1
    )
    assert video.frames.shape == (frames, 216, width, 3)


def test_base_model_constrains_the_first_frame_at_each_noise_level(model_directory, monkeypatch):
    shutil.rmtree(model_directory / "boximator")
    runtime = boxrt.load(model_directory, device="cpu")
    recorded, noise = record_steps(runtime, monkeypatch), torch.randn(1, 8, 2, 8, 8)
    video = runtime.generate("a ball", None, IMAGE, latents=noise, num_inference_steps=4)

    latent = runtime._runner.encode(torch.from_numpy(IMAGE)[None])[:, 0]
    alphas_cumprod = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000), 0)[[999, 749, 499, 249]]
    for (x, _), alpha_cumprod in zip(recorded, alphas_cumprod, strict=True):
        expected = alpha_cumprod.sqrt() * latent + (1 - alpha_cumprod).sqrt() * noise[0, :, 0]
        torch.testing.assert_close(x[0, :, 0], expected)
    assert compute_psnr(video.frames[:1], runtime._runner.decode(latent[:, None]).numpy()) > 60


def test_decoding_is_chunked_by_pixel_count(shapes, monkeypatch):
    latents = torch.randn(8, 7, 8, 8)
    expected, sizes = shapes._runner.decode(latents).numpy(), []
    monkeypatch.setattr(vae, "MAX_DECODE_PIXELS", 3 * 64 * 64)
    with shapes._runner._vae.network.decoder.register_forward_pre_hook(
        lambda _, args: sizes.append(len(args[0]))
    ):
        assert compute_psnr(shapes._runner.decode(latents).numpy(), expected) > 60
    assert sizes == [3, 3, 3]


def test_overflow_raises_generation_error(shapes):
    with pytest.raises(GenerationError, match="overflowed"):
        shapes.generate("a ball", latents=torch.full((1, 8, 2, 4, 4), 3e38), num_inference_steps=2)


def allocate_too_much(*_):
    torch.empty(2**60, dtype=torch.uint8)


def raise_gpu_out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.50 GiB. GPU 0 has ...")


@pytest.mark.parametrize(
    "target",
    [
        "boxrt.runtime.prepared_request.draw_noise",
        "boxrt.families.unet3d.runner.UNetRunner.prepare",
        "boxrt.families.unet3d.runner.UNetRunner.decode",
    ],
)
@pytest.mark.parametrize(
    ("allocate", "size"),
    [
        (allocate_too_much, "CPU could not allocate 1,099,511,627,776 MiB"),
        (lambda *_: np.empty(2**60, np.uint8), "CPU could not allocate 1 EiB"),
        (raise_gpu_out_of_memory, "GPU could not allocate 2.5 GiB"),
    ],
)
def test_out_of_memory_error_names_the_sizes(shapes, monkeypatch, target, allocate, size):
    monkeypatch.setattr(target, allocate)
    message = f"1 frames of 8x64 ran out of memory; lower the size.*{size}"
    with pytest.raises(GenerationError, match=message):
        shapes.generate("a ball", num_frames=1, width=8, num_inference_steps=1)


def test_model_that_exceeds_memory_is_a_model_error(monkeypatch):
    monkeypatch.setattr("boxrt.families.unet3d.factory.lower", raise_gpu_out_of_memory)
    with pytest.raises(boxrt.ModelError, match=r"loading the model ran out of memory.*2\.5 GiB"):
        boxrt.load("shapes", device="cpu")


def test_cancel_stops_after_the_step_and_does_not_affect_later_requests(shapes):
    before, cancel, steps = shapes.generate("a ball", BOX, seed=1, **FAST_OPTIONS), Event(), []

    def on_step(completed, total):
        steps.append((completed, total))
        if completed == 2:
            cancel.set()

    with pytest.raises(Cancelled, match="after 2 of 3 steps"):
        shapes.generate("a block", on_step=on_step, cancel=cancel, **FAST_OPTIONS)
    assert steps == [(1, 3), (2, 3)]
    assert np.array_equal(
        shapes.generate("a ball", BOX, seed=1, **FAST_OPTIONS).frames, before.frames
    )


@pytest.mark.parametrize("sampler", ["ddim", "dpmsolver++"])
def test_concurrent_requests_with_different_step_counts_do_not_interfere(shapes, sampler):
    def generate_frames(steps):
        options = FAST_OPTIONS | {"num_inference_steps": steps, "sampler": sampler}
        return shapes.generate("a ball", BOX, seed=1, **options).frames

    with ThreadPoolExecutor(3) as pool:
        batched = list(pool.map(generate_frames, (2, 3, 5)))
    assert all(
        compute_psnr(actual, generate_frames(steps)) > 60
        for actual, steps in zip(batched, (2, 3, 5), strict=True)
    )


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_bar_is_drawn_only_on_a_terminal(shapes, capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    shapes.generate("a ball", **FAST_OPTIONS)
    assert ("0/3" in capsys.readouterr().err) == is_terminal


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": None}, "prompt: .*string, got None"),
        ({"prompt": "a ball " * 12}, "prompt: it is 24 tokens long, and this model reads 22"),
        ({"prompt": "a" * 10**6}, "prompt: .*at most 10000"),
        ({"prompt": "a \udcff"}, "prompt: .*unicode"),
        ({"negative_prompt": "red " * 23}, "negative_prompt: it is 23 tokens long"),
        ({"num_frames": 0}, "num_frames: .*got 0"),
        ({"num_frames": 10**9}, "num_frames: .*512"),
        ({"num_inference_steps": 0}, "num_inference_steps: .*got 0"),
        ({"guidance_scale": float("nan")}, "guidance_scale: .*got nan"),
        ({"width": 60}, "width: got 60; it must be a multiple of 8, such as 64"),
        ({"guidance_scale": 0}, "guidance_scale: .*equal to 1, got 0"),
        ({"guidance_scale": 1, "negative_prompt": "red"}, "negative_prompt: it has no effect"),
        ({"num_inference_steps": 501}, "501 steps do not fit .* use 500"),
        ({"num_frames": True}, "num_frames: got True"),
        ({"scene": BOX}, "scene: unknown keyword; did you mean boxes"),
        ({"seed": -1}, "seed: .*got -1"),
        ({"seed": 1.5}, "seed: .*got 1.5"),
        ({"steps": 3}, "steps: unknown keyword; did you mean num_inference_steps"),
        ({"preset": "turbo"}, "preset: .*'draft', got 'turbo'"),
        ({"preset": "fast", "sampler": "lcm"}, "preset: 'fast' extrapolates steps"),
        ({"control": "magic"}, "control: .*got 'magic'"),
        ({"sampler": "euler"}, "sampler: .*'lcm', got 'euler'"),
        ({"scheduler": "lcm"}, "did you mean sampler"),
        ({"sampler": "lcm", "num_inference_steps": 51}, "do not fit the sampler lcm .* use 50"),
        ({"phrase_share": 1, "boxes": BOX}, "phrase_share: it has no effect"),
        ({"adapter_step_fraction": 0.4, "boxes": BOX}, "adapter_step_fraction: .*Boximator"),
        ({"adapter_step_fraction": 0}, "adapter_step_fraction: .*got 0"),
        ({"adapter_step_fraction": 1.5}, "adapter_step_fraction: .*got 1.5"),
        ({"phrase_share": 2}, "phrase_share: .*got 2"),
        ({"cancel": True}, "cancel: .*Event"),
        ({"latents": [1.0]}, "latents: got a list"),
        ({"latents": torch.zeros(8, 16, 8, 8)}, r"latents: got \[8, 16, 8, 8\]"),
        ({"latents": torch.zeros(1, 4, 16, 8, 8)}, r"expected \[1, 8, 16, 8, 8\]"),
        ({"latents": torch.zeros(1, 8, 2, 8, 8), "num_frames": 3}, r"expected \[1, 8, 3, 8, 8\]"),
        ({"latents": torch.full((1, 8, 2, 8, 8), torch.nan)}, "latents: some are NaN"),
        ({"boxes": BOX * 9}, "9 objects, and 'shapes' has 8 slots"),
        ({"boxes": [{20: (0.1, 0.1, 0.4, 0.4)}]}, "20"),
        ({"first_frame": "absent.png"}, "absent.png"),
    ],
)
def test_invalid_input_error_names_its_cause(shapes, arguments, message):
    with pytest.raises(InputError, match=message):
        shapes.generate(**{"prompt": "a ball"} | arguments)


def test_numpy_scalars_are_accepted(shapes):
    video = shapes.generate(
        "a ball", seed=np.uint64(2**63 + 1), guidance_scale=np.float32(2), **FAST_OPTIONS
    )
    assert video.seed == 2**63 + 1


def test_all_requests_are_validated_before_any_runs(shapes):
    steps = []
    valid_request = Request("a ball", on_step=lambda *step: steps.append(step), **FAST_OPTIONS)
    with pytest.raises(InputError, match=r"requests\[1\]: width"):
        shapes.generate_batch([valid_request, Request("a ball", width=60)])
    assert steps == []


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"backend": "coreml"}, InputError, "backend: got 'coreml'; choose from auto, triton"),
        ({"backend": "onnxruntime"}, InputError, "create one with `boxrt export --format onnx`"),
        ({"backend": "triton"}, BackendError, "need an NVIDIA GPU, and the device is 'cpu'"),
        ({"device": "gpu"}, InputError, "device: got 'gpu'"),
        ({"device": "cuda:99"}, BackendError, "device 'cuda:99' is not usable"),
        ({"dtype": "int8"}, InputError, "dtype: got 'int8'"),
        ({"attention": "xformers"}, BackendError, "xformers does not work on 'cpu'"),
        ({"attention": "xformers", "backend": "reference"}, InputError, "serves the torch backend"),
    ],
)
def test_unsupported_runtime_config_is_rejected_without_fallback(arguments, error, message):
    with pytest.raises(error, match=message):
        boxrt.load("shapes", **{"device": "cpu"} | arguments)


def test_auto_backend_warns_when_it_falls_back_to_reference(model_directory):
    config = model_directory / "unet/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"mid_block_scale_factor": 2}))
    with pytest.warns(UserWarning, match="reference backend.*mid_block_scale_factor"):
        assert boxrt.load(model_directory, device="cpu").backend == "reference"


@pytest.mark.parametrize("dtype", [torch.float16, "bfloat16"])
def test_half_precision_approximates_fp32(shapes, dtype):
    runtime = boxrt.load("shapes", dtype=dtype)
    options = {"seed": 1, "num_inference_steps": 3, "num_frames": 2}
    actual, expected = (
        model.generate("a red ball", BOX, IMAGE, **options) for model in (runtime, shapes)
    )
    assert compute_psnr(actual.frames, expected.frames) > 30


def test_generate_caches_the_model_until_its_files_change(model_directory, monkeypatch):
    from boxrt.runtime import loading

    load_calls, create_runtime = [], loading._create_runtime
    monkeypatch.setattr(
        loading, "_create_runtime", lambda *args: load_calls.append(args) or create_runtime(*args)
    )
    for _ in range(2):
        boxrt.generate("a ball", BOX, model=model_directory, device="cpu", **FAST_OPTIONS).save(
            model_directory / "video.gif"
        )
    assert len(load_calls) == 1
    (model_directory / "boxrt.json").write_text('{"width": 32, "height": 16}')
    options = {"num_frames": 4, "num_inference_steps": 1}
    video = boxrt.generate("a ball", model=model_directory, device="cpu", **options)
    assert video.frames.shape == (4, 16, 32, 3)


def test_importing_boxrt_and_the_cli_does_not_import_torch_or_av():
    program = "import sys, boxrt.cli.commands; boxrt.media, boxrt.Request; "
    program += "print({'torch', 'av'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
