"""Resuming after interruptions, failed writes and corruption."""

import json
import resource
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import torch
from filelock import FileLock

from boxrt.training import run as run_module
from boxrt.training.training_module import TrainingModule
from training.runs import assert_same_run, build_arguments, read_files, read_losses, write_dataset


@pytest.fixture
def copied_run(reference_run, tmp_path):
    return shutil.copytree(reference_run, tmp_path / "run")


@contextmanager
def limit_file_size(byte_count):
    """Writes beyond the limit fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def assert_write_error(result, subject, output):
    exit_code, _, stderr = result
    assert (exit_code, stderr.count("\n")) == (1, 1), stderr
    assert f"cannot write {subject} in {output}" in stderr
    assert "File too large" in stderr
    assert not list(output.rglob(".boxrt-*"))


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_run_resumes_exactly_after_a_failed_checkpoint_write(
    run_training, reference_run, tmp_path, monkeypatch, optimizer
):
    settings, output, save = f'optimizer = "{optimizer}"', tmp_path / "interrupted", torch.save
    if optimizer != "adam":
        reference_run = tmp_path / "uninterrupted"
        run_training(reference_run, settings=settings, checkpoint_every=4)

    def save_or_fail(state, file):
        with limit_file_size(500_000 if len(state["losses"]) == 2 else 10**9):
            save(state, file)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", save_or_fail)
        assert_write_error(run_training(output, settings=settings), "checkpoint.pt", output)
    exit_code, stdout, _ = run_training(output, settings=settings, checkpoint_every=9)
    assert (exit_code, stdout.splitlines()[0]) == (0, "resuming after step 1 of 4")
    assert_same_run(output, reference_run)


def test_failed_pipeline_write_keeps_the_earlier_pipeline(run_training, tmp_path):
    output = tmp_path / "run"

    def run_with_limit(byte_count):
        with limit_file_size(byte_count):
            return run_training(output, "--steps", 1, settings="unfreeze_base = true")

    assert run_with_limit(10**9)[0] == 0
    before = read_files(output)
    assert_write_error(run_with_limit(500_000), "the weights", output)
    assert read_files(output) == before

    shutil.rmtree(output / "vae")  # safetensors writes this one, and raises its own exception
    assert_write_error(run_with_limit(500_000), "the weights", output)
    assert run_with_limit(10**9)[0] == 0
    assert read_files(output) == before


def zero_a_block(content):
    start = len(content) // 10
    content[start : start + 4096] = bytes(4096)


def flip_a_bit(content):
    content[content.index(b"losses") + 12] ^= 1  # in the first loss


def truncate(content):
    del content[len(content) // 2 :]


def mark_a_tensor_as_a_directory(content):
    """A ZIP file's central directory stores the attributes 8 bytes before the name."""
    content[content.rindex(b"/data/0") - len(b"archive") - 8] |= 0x10


@pytest.mark.parametrize(
    "corrupt", [zero_a_block, flip_a_bit, truncate, bytearray.clear, mark_a_tensor_as_a_directory]
)
def test_corrupt_checkpoint_is_rejected_and_no_file_changes(run_training, copied_run, corrupt):
    content = bytearray((copied_run / "checkpoint.pt").read_bytes())
    corrupt(content)
    (copied_run / "checkpoint.pt").write_bytes(content)
    before = read_files(copied_run)
    exit_code, _, stderr = run_training(copied_run)
    assert (exit_code, stderr.count("\n")) == (1, 1)
    assert "checkpoint.pt is unreadable" in stderr
    assert read_files(copied_run) == before


def test_version_1_run_keeps_its_clips_dropout_and_metadata(run_training, tmp_path, monkeypatch):
    output, data = tmp_path / "run", write_dataset(tmp_path / "clips", "ab")
    assert run_training(output, "--steps", 1, data=data)[0] == 0
    metadata = json.loads((output / "training.json").read_text()) | {"version": 1}
    del metadata["validation_clips"], metadata["config"]["validation_fraction"]
    (output / "training.json").write_text(json.dumps(metadata))

    calls = []
    monkeypatch.setattr(run_module, "TrainingDataset", lambda *args: calls.append(args) or [])
    assert run_training(output, "--steps", 1, data=data)[0] == 0
    [(clips, _, _, run_version)] = calls
    assert ([clip.name for clip in clips], run_version) == (["a", "b"], 1)
    assert (output / "training.json").read_text() == json.dumps(metadata)


@pytest.mark.slow
def test_killed_run_resumes_exactly(tmp_path):
    def build_command(name):
        arguments = build_arguments(tmp_path / name, "shapes")
        return [sys.executable, "-m", "boxrt", *arguments, "--steps", "20"]

    subprocess.run(build_command("uninterrupted"), check=True)
    with subprocess.Popen(build_command("killed")) as process:
        while process.poll() is None and not (tmp_path / "killed/losses.csv").exists():
            time.sleep(0.05)
        process.kill()
    assert len(read_losses(tmp_path / "killed")) < 20
    subprocess.run(build_command("killed"), check=True)
    assert_same_run(tmp_path / "killed", tmp_path / "uninterrupted")
    assert not list(tmp_path.rglob(".boxrt-*"))


def test_non_finite_loss_stops_the_run_and_keeps_the_last_checkpoint(
    run_training, reference_run, tmp_path, monkeypatch
):
    forward, factors = TrainingModule.forward, iter([1, 1, torch.nan])
    with monkeypatch.context() as patch:
        patch.setattr(
            TrainingModule, "forward", lambda self, batch: forward(self, batch) * next(factors)
        )
        exit_code, _, stderr = run_training(tmp_path / "run")
    assert (exit_code, "step 3 has a loss of nan" in stderr) == (1, True)
    assert len(read_losses(tmp_path / "run")) == 2
    run_training(tmp_path / "run")
    assert_same_run(tmp_path / "run", reference_run)


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        (["--batch-size", 4], "", "batch_size was 3, and is now 4"),
        (["--steps", 8], "", "stages"),
        (["--adapter", "RUN"], "", "starting_weights was"),
        (["CLIPS"], "", 'data was "1,000,000 clips'),
        (["--adapter", "shapes"], "", "but the adapter has"),
        ([], "validation_fraction = 0.5", "validation_fraction was 0.05, and is now 0.5"),
    ],
)
def test_resume_with_different_inputs_is_rejected(
    run_training, reference_run, tmp_path, flags, settings, message
):
    paths = {"RUN": reference_run, "CLIPS": write_dataset(tmp_path / "clips", "a")}
    before, flags = read_files(reference_run), [paths.get(flag, flag) for flag in flags]
    data = flags.pop() if flags == [paths["CLIPS"]] else "shapes"
    exit_code, _, stderr = run_training(reference_run, *flags, data=data, settings=settings)
    assert (exit_code, message in stderr) == (2, True), stderr
    assert read_files(reference_run) == before


def test_locked_directory_or_missing_checkpoint_is_rejected(
    run_training, reference_run, copied_run
):
    with FileLock(copied_run / ".training.lock"):
        assert "another run has locked it" in run_training(copied_run)[2]
    (copied_run / "checkpoint.pt").unlink()
    assert "contains trained weights, but no checkpoint.pt" in run_training(copied_run)[2]
    assert_same_run(copied_run, reference_run)
