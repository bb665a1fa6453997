import json
import re
import resource
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import av
import numpy as np
import pytest
import typer.main
from PIL import Image

import boxrt
from boxrt.backends.runtime_config import RuntimeConfig
from boxrt.cli.commands import app
from boxrt.diagnostics import verify
from boxrt.diagnostics.tune import format_result, format_summary, tune
from boxrt.families.unet3d.engine import lower, lowering
from boxrt.families.unet3d.factory import create_triton_backend
from boxrt.families.unet3d.runner import UNetRunner
from boxrt.runtime import loading
from boxrt_kernels.gpu_info import GpuInfo
from boxrt_kernels.op import LIBRARY
from boxrt_kernels.ops import attention
from boxrt_kernels.regions import compute_region_bias
from boxrt_kernels.tuning import TileCache, Tuner
from boxrt_kernels.tuning.call import Call
from fidelity import compute_psnr, decode_webp
from random_model import random_model
from support.layouts import save_lvd

SCENE = Path(__file__).parents[2] / "examples/end_box.json"
GENERATE_ARGS = "generate", "a red ball", "--model", "shapes", "--device", "cpu", "--steps", 2
SMALL_OPTIONS = {"num_inference_steps": 2, "num_frames": 2, "width": 16, "height": 16}
SMALL_ARGS = *GENERATE_ARGS, "--frames", 2, "--width", 16, "--height", 16


def test_generate_reports_the_score_and_crop_and_writes_labels(run_cli, tmp_path):
    Image.new("RGB", (100, 90), "white").save(image := tmp_path / "image.png")
    flags = "--scene", SCENE, "--last-frame", image, "--score", "--labels", "coco", "--scale", 2
    exit_code, stdout, _ = run_cli(*GENERATE_ARGS, "--frames", 2, *flags, "-o", tmp_path / "a.gif")
    assert exit_code == 0
    assert re.search(r"IoU \d\.\d\d, image cropped to \(0\.05, 0, 0\.95, 1\)", stdout)
    labels = json.loads((tmp_path / "a.coco.json").read_text())
    assert (labels["info"]["box_source"], labels["images"][0]["width"]) == ("tracked", 128)


def test_labels_do_not_overwrite_the_scene(run_cli, tmp_path):
    (scene := tmp_path / "a.coco.json").write_bytes(SCENE.read_bytes())
    flags = "--scene", scene, "--labels", "coco", "-o", tmp_path / "a.mp4"
    assert (run_cli(*SMALL_ARGS, *flags)[0], scene.read_bytes()) == (2, SCENE.read_bytes())


def test_output_too_large_for_its_encoder_is_rejected_before_generating(
    run_cli, tmp_path, monkeypatch
):
    monkeypatch.delattr(boxrt.Runtime, "generate")
    flags = "--width", 1032, "--height", 8, "--scale", 16, "-o", tmp_path / "a.webp"
    exit_code, _, stderr = run_cli(*GENERATE_ARGS, *flags)
    assert (exit_code, "at most 16383" in stderr) == (2, True)


def test_generate_output_matches_the_python_api(run_cli, shapes, tmp_path):
    image, output = tmp_path / "image.png", tmp_path / "my video.mp4"
    Image.new("RGB", (90, 90), "grey").save(image)
    exit_code, stdout, stderr = run_cli(
        *GENERATE_ARGS, "--scene", SCENE, "--first-frame", image, "--seed", 7, "-o", output
    )
    assert (exit_code, stderr) == (0, "")
    assert "16 frames, seed 7" in stdout
    with av.open(output) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert (
        compute_psnr(
            frames,
            shapes.generate("a red ball", SCENE, image, seed=7, num_inference_steps=2).frames,
        )
        > 30
    )


def test_boxes_are_drawn_on_request(run_cli, shapes, tmp_path):
    output = tmp_path / "video.webp"
    run_cli(*SMALL_ARGS, "--scene", SCENE, "--seed", 7, "--show-boxes", "--scale", 2, "-o", output)
    video = shapes.generate("a red ball", SCENE, seed=7, **SMALL_OPTIONS)
    assert np.array_equal(Image.open(output).convert("RGB"), video.with_boxes(2).frames[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "video.mp4", "--frames", 0], "num_frames"),
        (["-o", "video.avi"], ".mp4, .gif, .webp"),
        (["-o", "absent/video.mp4"], "create the directory"),
        (["-o", "video.gif", "--fps", 60], "at most 50 fps"),
        (["-o", "video.mp4", "--scene", "absent.json"], "absent.json"),
        (["-o", "video.mp4", "--seed", 1, "--seed", 1], "--seed: 1 is repeated"),
        (["-o", "video.mp4", "--seed", 1, "--seed", -1], "got -1"),
        (["-o", "video.mp4", "--num-inference-steps", 3], "--steps: it is given 2 times"),
    ],
)
def test_invalid_argument_prints_one_line_before_the_model_loads(
    run_cli, monkeypatch, tmp_path, arguments, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(boxrt, "generate", None)
    exit_code, _, stderr = run_cli(*GENERATE_ARGS, *arguments)
    assert (exit_code, stderr.count("\n"), list(tmp_path.iterdir())) == (2, 1, [])
    assert message in stderr


def test_no_command_drops_a_repeated_flag(run_cli):
    repeatable_flags = set()
    for name, command in typer.main.get_command(app).commands.items():
        for option in (x for x in command.params if x.param_type_name == "option"):
            if option.multiple:
                repeatable_flags.add(option.opts[0])
                continue
            value = [] if option.is_flag else ["1"]
            last_flag = [*option.opts, *option.secondary_opts][-1]
            exit_code, _, stderr = run_cli(name, option.opts[0], *value, last_flag, *value)
            assert (exit_code, f"{last_flag}: it is given 2 times" in stderr) == (2, True)
    assert "--seed" in repeatable_flags


def test_repeated_seed_writes_every_video_that_succeeds(run_cli, shapes, tmp_path, monkeypatch):
    def save_unless_seed_2(video, path):
        if video.seed == 2:
            np.empty(2**60, np.uint8)
        save(video, path)

    loads, save = [], boxrt.Video.save
    monkeypatch.setattr(loading, "_cached_runtime", {})
    monkeypatch.setattr(loading, "_create_runtime", lambda *_: loads.append(1) or shapes)
    monkeypatch.setattr(boxrt.Video, "save", save_unless_seed_2)
    seeds = "--seed", 1, "--seed", 2, "--seed", 3
    exit_code, stdout, stderr = run_cli(*SMALL_ARGS, *seeds, "-o", tmp_path / "clip.webp")
    assert (exit_code, stdout.count("\n"), stderr.count("\n"), loads) == (1, 2, 1, [1])
    assert stderr.startswith("boxrt: seed 2: saving Video(2 frames of 16x16")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clip-1.webp", "clip-3.webp"]
    for seed in 1, 3:
        actual = decode_webp((tmp_path / f"clip-{seed}.webp").read_bytes())
        expected = shapes.generate("a red ball", seed=seed, **SMALL_OPTIONS).frames
        assert np.array_equal(actual, expected)


@pytest.mark.parametrize("suffix", [".mp4", ".gif", ".webp"])
def test_full_disk_prints_one_line_that_names_the_output(run_cli, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # the limit would truncate it
    output, limits = tmp_path / f"boxes{suffix}", resource.getrlimit(resource.RLIMIT_FSIZE)
    arguments = "preview", "--scene", SCENE, "--width", 32, "--height", 32, "-o", output
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        exit_code, _, stderr = run_cli(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (exit_code, stderr.count("\n"), list(tmp_path.iterdir())) == (1, 1, [])
    assert f"File too large: '{output}'" in stderr


def test_failed_allocation_in_any_command_prints_one_line(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(boxrt.Video, "save", lambda *_: np.empty(2**60, np.uint8))
    exit_code, _, stderr = run_cli("preview", "--scene", SCENE, "-o", tmp_path / "boxes.gif")
    assert (exit_code, stderr.count("\n")) == (1, 1)
    assert "could not allocate 1 EiB" in stderr


def test_first_frame_is_never_overwritten(run_cli, tmp_path):
    Image.new("RGB", (8, 8)).save(image_path := tmp_path / "in.gif")
    exit_code, _, stderr = run_cli(*GENERATE_ARGS, "--first-frame", image_path, "-o", image_path)
    assert (exit_code, Image.open(image_path).size) == (2, (8, 8))
    assert "it is the first frame" in stderr


def test_tune_needs_a_gpu(run_cli):
    exit_code, _, stderr = run_cli("tune", "--model", "shapes", "--device", "cpu")
    assert exit_code == 1
    assert "NVIDIA GPU" in stderr


def test_tuning_covers_every_call_that_generation_makes(monkeypatch):
    """The search is stubbed, so only the set of tuned calls is tested."""
    pytest.importorskip("triton")
    source, runtime_config = random_model("small"), RuntimeConfig.resolve("cpu")
    size = {"num_frames": 2, "width": 32, "height": 16}
    monkeypatch.setattr(Call, "variants", lambda call, gpu: [LIBRARY])
    monkeypatch.setattr(Call, "launch", lambda call, variant: call.run_torch())
    gpu, lines = GpuInfo("test gpu", 90), []
    tuner = Tuner(
        gpu, lambda tuning: lines.append(format_result(tuning)), lambda function: 1000, repeats=1
    )
    tune(source, runtime_config, tuner, 2, **size)
    calls = sum(tuning.calls for tuning in tuner.results.values())
    assert f"add up to {calls}.00 ms" in format_summary(tuner)
    assert len(lines) == len(tuner.results)

    best_variants, get_best_variant = [], TileCache.get_best_variant
    monkeypatch.setattr(
        TileCache, "get_best_variant", lambda *args: best_variants.append(get_best_variant(*args))
    )
    backend = create_triton_backend(
        lower(source.unet, runtime_config.device, runtime_config.dtype),
        gpu,
        lambda function: function,
    )
    requests = [boxrt.Request("a ball", SCENE, num_inference_steps=2, **size)] * 2
    runner = UNetRunner(source, backend, runtime_config)
    boxrt.Runtime(source.preprocessor, runner, runtime_config).generate_batch(requests)
    assert set(best_variants) == {"Library()"}


@pytest.mark.gpu
def test_tune_stores_the_best_variants(run_cli, tmp_path):
    exit_code, stdout, _ = run_cli("tune", "--model", "shapes")
    assert exit_code == 0
    assert "rejected" not in stdout
    assert len(list(tmp_path.glob("cache/tiles/*/*.json"))) > 10


def test_generate_prints_the_control_method(run_cli, tmp_path):
    flags = "--scene", SCENE, "--control", "phrase", "--sampler", "lcm", "-o", tmp_path / "a.gif"
    exit_code, stdout, _ = run_cli(*SMALL_ARGS, *flags)
    assert (exit_code, stdout.rpartition(", ")[2]) == (0, "controlled by phrase\n")


@pytest.mark.parametrize(
    ("device", "triton"), [("cpu", "absent"), pytest.param("cuda", "ok", marks=pytest.mark.gpu)]
)
def test_doctor_tries_each_backend(run_cli, device, triton):
    exit_code, stdout, _ = run_cli("doctor", "--device", device)
    lines = dict(line.split(maxsplit=1) for line in stdout.splitlines())
    assert exit_code == 0
    assert f"torch {version('torch')}" in lines["libraries"]
    assert (lines["triton"].partition(":")[0], lines["torch"][:3]) == (triton, "ok:")


def test_doctor_detects_an_error_in_one_control_method(run_cli, tmp_path, monkeypatch):
    model = save_lvd(tmp_path).directory

    def run_doctor():
        flags = "--model", model, "--width", 32, "--height", 32, "--device", "cpu"
        exit_code, stdout, _ = run_cli("doctor", *flags)
        return exit_code, [
            " ".join(line.partition(":")[0].split()) for line in stdout.splitlines()[-3:]
        ]

    assert run_doctor() == (0, ["adapter ok", "phrase ok", "no boxes ok"])
    lower_box_attention = lowering.Lowering.box_attention
    monkeypatch.setattr(
        lowering.Lowering,
        "box_attention",
        lambda *x: replace(lower_box_attention(*x), feed_forward=None),
    )
    assert run_doctor() == (1, ["adapter FAILED", "phrase ok", "no boxes ok"])


def test_doctor_detects_ignored_boxes_within_the_tolerance(run_cli, monkeypatch):
    monkeypatch.setattr(verify, "_CPU_TOLERANCE", 10)
    monkeypatch.setattr(
        attention, "compute_region_bias", lambda *arguments: 0 * compute_region_bias(*arguments)
    )
    exit_code, stdout, _ = run_cli(
        "doctor", "--model", "shapes", "--device", "cpu", "--width", 32, "--height", 32
    )
    assert (exit_code, stdout.count("FAILED"), stdout.count("ok:")) == (1, 1, 2)


@pytest.mark.parametrize(
    "flags", [("--lora", "x"), ("--model", "shapes", "--backend", "reference")]
)
def test_doctor_rejects_flags_that_verify_nothing(run_cli, flags):
    assert run_cli("doctor", *flags)[0] == 2


def test_help_imports_no_slow_library():
    program = "import sys, boxrt.cli.commands; print(*{'numpy', 'pydantic'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"
