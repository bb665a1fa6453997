"""Builds the C library as its users do, runs ctest, and compares the C example with Python."""

import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import CLIPTokenizer

import boxrt
from boxrt import BackendError, InputError
from boxrt.bundle.directory import Bundle
from boxrt.options import OPTION_TYPES
from boxrt_export.bundle_builder import write_manifest
from boxrt_export.destination import list_files
from boxrt_export.native.plan import write_plan
from fidelity import compute_psnr
from shape_scenes import ShapeObject
from support.bundles import edit_manifest, flip_one_byte, update_manifest_hashes

pytestmark = pytest.mark.xdist_group("native")

ROOT = Path(__file__).parents[2]
# As in the example.
SCENE = ShapeObject(
    "ball", "red", "white", np.array([5, 60, 35, 90]) / 100, np.array([6, 1, 9, 4]) / 10
)


def run_command(*command):
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout + process.stderr


@pytest.fixture(scope="module")
def build_directory(native_bundle, tmp_path_factory):
    directory = tmp_path_factory.mktemp("build")
    torch_path = f"-DCMAKE_PREFIX_PATH={torch.utils.cmake_prefix_path}"
    run_command(
        "cmake", "-S", ROOT, "-B", directory, torch_path, f"-DBOXRT_TEST_BUNDLE={native_bundle}"
    )
    assert "warning" not in run_command("cmake", "--build", directory, "--parallel", "2")
    return directory


@pytest.fixture(scope="module")
def example_binary(build_directory, tmp_path_factory):
    """Built in C alone, against the installed package."""
    prefix, directory = tmp_path_factory.mktemp("prefix"), tmp_path_factory.mktemp("example")
    run_command("cmake", "--install", build_directory, "--prefix", prefix)
    run_command(
        "cmake", "-S", ROOT / "runtime/examples", "-B", directory, f"-DCMAKE_PREFIX_PATH={prefix}"
    )
    run_command("cmake", "--build", directory)
    return directory / "move_box"


@pytest.fixture
def native_copy(native_bundle, tmp_path):
    """A native bundle that a test may modify."""
    return shutil.copytree(native_bundle, tmp_path / "bundle")


def test_ctest(build_directory):
    assert "100% tests passed" in run_command(
        "ctest", "--test-dir", build_directory, "--no-tests=error", "-V"
    )


def run_example_and_runtime(example_binary, bundle, runtime, directory, *, with_image=True):
    """Return the example's frames, and the video that `runtime` generates for the same request."""
    size = Bundle.read(bundle).manifest.defaults.model_dump(include=set(OPTION_TYPES))
    image = SCENE.render_first_frame().resize((size["width"], size["height"]))
    (first_frame_path := directory / "first.rgb").write_bytes(image.tobytes())
    ids = CLIPTokenizer.from_pretrained(bundle / "tokenizer")(SCENE.prompt).input_ids
    seed, output = 2**63 + 7, directory / "video.rgb"
    run_command(
        example_binary,
        bundle,
        output,
        first_frame_path if with_image else "-",
        *map(str, [seed, *ids]),
    )

    trajectory = np.linspace(SCENE.start, SCENE.end, size["num_frames"])
    first_frame = image if with_image else None
    video, reversed_video = (
        runtime.generate(
            SCENE.prompt,
            [dict(enumerate(boxes))],
            first_frame,
            seed=seed,
            control="adapter",
            **size,
        )
        for boxes in (trajectory, trajectory[::-1])
    )
    assert compute_psnr(reversed_video.frames, video.frames) < 40, "the boxes have no effect"
    return np.fromfile(output, np.uint8).reshape(video.frames.shape), video


def set_default_step_count(bundle, step_count):
    defaults = Bundle.read(bundle).manifest.defaults.model_dump()
    edit_manifest(bundle, defaults=defaults | {"num_inference_steps": step_count})
    edit_plan(num_inference_steps=step_count)(bundle)


@pytest.mark.parametrize("with_image", [True, False])
def test_c_example_matches_torch(
    example_binary, native_copy, shallow_runtime, tmp_path, with_image
):
    set_default_step_count(native_copy, 6)
    frames, expected = run_example_and_runtime(
        example_binary, native_copy, shallow_runtime, tmp_path, with_image=with_image
    )
    assert compute_psnr(frames, expected.frames) > 40


def test_default_negative_prompt_applies(example_binary, native_copy, shallow_runtime, tmp_path):
    bundle = Bundle.read(native_copy)
    overrides = {"negative_prompt": "a red ball", "num_inference_steps": 2, "guidance_scale": 9}
    defaults = bundle.manifest.defaults.model_copy(update=overrides)
    manifest = bundle.manifest.model_copy(update={"defaults": defaults})
    write_manifest(bundle.directory, manifest)
    preprocessor = bundle.load_preprocessor()
    preprocessor = replace(
        preprocessor, descriptor=replace(preprocessor.descriptor, defaults=defaults)
    )
    write_plan(
        bundle.directory, preprocessor, manifest.graphs, torch.device("cpu"), manifest.targets
    )
    update_manifest_hashes(native_copy)
    frames, expected = run_example_and_runtime(
        example_binary, native_copy, shallow_runtime, tmp_path, with_image=False
    )
    assert compute_psnr(frames, expected.frames) > 40


@pytest.mark.slow
def test_odd_size_without_guidance_decodes_in_chunks(
    example_binary, export_shapes, shapes, tmp_path
):
    size = "--width", "520", "--height", "344", "--frames", "3", "--steps", "2", "--guidance", "1"
    bundle = export_shapes("--format", "native", "--device", "cpu", *size)
    assert torch.load(bundle / "plan.pt")["part_starts"] == [0, 1]
    frames, expected = run_example_and_runtime(example_binary, bundle, shapes, tmp_path)
    assert compute_psnr(frames, expected.frames) > 40


@pytest.mark.gpu
def test_cuda_bundle_matches_torch(example_binary, native_cuda_bundle, shapes, tmp_path):
    frames, expected = run_example_and_runtime(example_binary, native_cuda_bundle, shapes, tmp_path)
    assert compute_psnr(frames, expected.frames) > 40


def test_library_does_not_link_python_and_exports_only_its_api(build_directory, example_binary):
    dependencies = [line.split()[0] for line in run_command("ldd", example_binary).splitlines()]
    assert "libtorch_cpu.so" in dependencies
    assert ("libtorch_cuda.so" in dependencies) == (torch.version.cuda is not None)
    assert not [name for name in dependencies if "python" in name]
    symbols = run_command(
        "nm", "-D", "--defined-only", "-j", build_directory / "runtime/libboxrt.so"
    ).split()
    calls = "close", "generate", "get_info", "last_error", "open"
    assert sorted(symbols) == [f"boxrt_{call}" for call in calls]


def edit_plan(**changes):
    def edit(directory):
        torch.save(torch.load(directory / "plan.pt") | changes, directory / "plan.pt")
        update_manifest_hashes(directory)

    return edit


def truncate_and_rehash(name):
    def truncate(directory):
        os.truncate(directory / name, 999)
        update_manifest_hashes(directory)

    return truncate


def edit_file_entries(edit):
    def edit_directory(directory):
        edit(files := Bundle.read(directory).manifest.model_dump()["files"])
        edit_manifest(directory, files=files)

    return edit_directory


def reshape_keys(directory):
    tensors = torch.load(directory / "plan.pt")["tensors"]
    edit_plan(tensors=tensors | {"text_keys_0": torch.zeros(1)})(directory)


def get_example_error(example_binary, bundle):
    output = bundle.with_name("video.rgb")
    command = [example_binary, bundle, output, "-", "0", "573", "574"]
    env = os.environ | {"TMPDIR": str(bundle.parent)}
    process = subprocess.run(command, capture_output=True, text=True, env=env)
    assert process.returncode == 1
    assert not output.exists()
    return process.stderr


@pytest.mark.parametrize(
    ("corrupt", "pattern"),
    [
        (lambda directory: os.truncate(directory / "step.pt2", 999), "step.pt2 has 999 bytes, not"),
        (lambda directory: (directory / "decode.pt2").unlink(), "decode.pt2 is missing"),
        (lambda directory: (directory / "manifest.json").unlink(), "boxrt export --format native"),
        (
            edit_file_entries(lambda files: files["step.pt2"].update(size=6_000_000_001)),
            r"step.pt2 has \d+ bytes, not 6000000001",
        ),
        (edit_file_entries(lambda files: files.pop("step.pt2")), "does not list step.pt2"),
        (
            edit_file_entries(lambda files: files.pop("plan.pt")),
            "does not list plan.pt; .* `boxrt export --format native`",
        ),
        (truncate_and_rehash("plan.pt"), "plan.pt is damaged"),
        (
            truncate_and_rehash("update.pt2"),
            "libtorch cannot load .* rebuild the bundle with `boxrt export --format native`",
        ),
        (edit_plan(version=2), "has version 2, and this library reads version 1"),
        (
            edit_plan(torch=[99, 0]),
            "needs libtorch 99.0 or newer.* upgrade libtorch, or rebuild the bundle",
        ),
        (edit_plan(targets=["SVE256"]), "built for SVE256, and this hardware is"),
        (edit_plan(device="cuda", targets=["sm1"]), "was built for"),
        (reshape_keys, "disagree about text_keys_0"),
    ],
)
def test_corrupt_or_incompatible_bundle_is_reported(example_binary, native_copy, corrupt, pattern):
    corrupt(native_copy)
    assert re.search(pattern, get_example_error(example_binary, native_copy), re.DOTALL)


def test_one_changed_byte_in_any_file_is_reported(example_binary, native_copy):
    names = set(list_files(native_copy)) - {"manifest.json"}
    assert {"plan.pt", "step.pt2", "tokenizer/tokenizer.json"} < names
    for name in names:
        flip_one_byte(native_copy / name)
        assert f"{name} has changed" in get_example_error(example_binary, native_copy)
        flip_one_byte(native_copy / name)


def test_plan_that_records_a_six_gigabyte_graph_is_readable(example_binary, native_copy):
    bundle, step = Bundle.read(native_copy), native_copy / "step.pt2"
    os.truncate(step, 6_000_000_001)  # sparse
    graphs = bundle.manifest.graphs
    write_plan(native_copy, bundle.load_preprocessor(), graphs, torch.device("cpu"), ["SVE256"])
    truncate_and_rehash(step.name)(native_copy)
    assert "built for SVE256" in get_example_error(example_binary, native_copy)


def test_python_runs_a_native_bundle_only_with_an_explicit_backend(native_bundle, shallow_runtime):
    with pytest.raises(InputError, match="If you trust its source, run it with backend='native'"):
        boxrt.load(native_bundle)
    runtimes = boxrt.load(native_bundle, backend="native"), shallow_runtime
    arguments = SCENE.prompt, SCENE.boxes, SCENE.render_first_frame()
    video, expected = (r.generate(*arguments, seed=1, num_inference_steps=3) for r in runtimes)
    assert compute_psnr(video.frames, expected.frames) > 40


def set_torch_version(bundle, version):
    edit_manifest(bundle, libraries=Bundle.read(bundle).manifest.libraries | {"torch": version})


def test_python_accepts_an_older_torch_version(native_copy):
    set_torch_version(native_copy, "2.9.1+cpu")
    assert boxrt.load(native_copy, backend="native").backend == "native"


def test_python_rejects_a_newer_torch_version(native_copy):
    set_torch_version(native_copy, "2.100.0")
    with pytest.raises(BackendError, match=r"PyTorch 2\.100\.0, which is newer .* `boxrt export"):
        boxrt.load(native_copy, backend="native")


def test_python_suggests_rebuilding_a_graph_that_does_not_load(native_copy):
    set_torch_version(native_copy, "2.9.1")
    truncate_and_rehash("condition.pt2")(native_copy)
    with pytest.raises(BackendError, match=r"(?s)compiled with 2\.9\.1 .* `boxrt export"):
        boxrt.load(native_copy, backend="native")
