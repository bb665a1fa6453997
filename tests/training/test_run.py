"""End-to-end training runs through the CLI."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import boxrt
from boxrt.backends.runtime_config import RuntimeConfig
from boxrt.families.unet3d.checkpoint import Checkpoint
from boxrt.families.unet3d.scheduler import get_explicit_config
from boxrt.hub.registry import BUNDLED
from boxrt.training import run as run_module
from boxrt.training.training_module import TrainingModule
from fidelity import compute_psnr
from support.compare import relative_error
from support.kernels import compute_kernel_error
from support.layouts import save_i2vgen, save_lvd
from training.runs import (
    MODULE_WEIGHTS,
    build_arguments,
    read_files,
    read_losses,
    run_rank,
    write_dataset,
)

BOXES = [{0: (0.1, 0.1, 0.5, 0.5), -1: (0.5, 0.5, 0.9, 0.9)}]


def generate_frames(**model):
    options = {"seed": 0, "num_frames": 3, "num_inference_steps": 2, "device": "cpu"}
    return boxrt.generate("a red ball", BOXES, **options | {"model": "shapes"} | model).frames


@pytest.fixture
def training_modules(monkeypatch):
    """Record each `TrainingModule` that the test creates."""
    modules = []

    def record_module(*args, **kwargs):
        modules.append(TrainingModule(*args, **kwargs))
        return modules[-1]

    monkeypatch.setattr(run_module, "TrainingModule", record_module)
    return modules


def test_training_updates_exactly_the_module_weights(
    run_training, tmp_path, training_modules, make_source_model
):
    assert run_training(tmp_path / "run", checkpoint_every=4)[0] == 0
    before = {name: x.state_dict() for name, x in make_source_model().networks.items()}
    changed = {
        f"{name}.{key}"
        for name, network in training_modules[0].source.networks.items()
        for key, weight in network.state_dict().items()
        if not torch.equal(weight, before[name][key])
    }
    assert changed == load_file(tmp_path / "run" / MODULE_WEIGHTS).keys()
    assert all(".fuser." in key or key.startswith("box_encoder.") for key in changed)


def test_output_loads_as_an_adapter(reference_run, model_directory):
    reference = generate_frames(adapter=reference_run, backend="reference")
    assert compute_psnr(generate_frames(adapter=reference_run, backend="torch"), reference) > 60
    shutil.rmtree(model_directory / "boximator")
    base_video = boxrt.load(model_directory, device="cpu").generate(
        "a red ball", seed=0, num_frames=3, num_inference_steps=2
    )
    assert compute_psnr(base_video.frames, reference) < 60


@pytest.mark.slow
def test_output_runs_with_triton_kernels_and_onnx(reference_run, tmp_path):
    assert compute_kernel_error("shapes", "adapter", reference_run) < 1e-4
    bundle = boxrt.export("shapes", tmp_path / "bundle", adapter=reference_run, num_frames=3)
    assert compute_psnr(generate_frames(model=bundle), generate_frames(adapter=reference_run)) > 50


def test_two_processes_match_one_process(reference_run, small_model, tmp_path, make_source_model):
    """With a batch of 3, rank 0 accumulates two micro-batches and rank 1 has one."""
    arguments = build_arguments(tmp_path / "run", small_model, micro_batch_size=1)
    rank_arguments = (tmp_path / "rendezvous").as_uri(), arguments
    torch.multiprocessing.start_processes(run_rank, rank_arguments, 2, start_method="forkserver")

    assert read_losses(tmp_path / "run") == pytest.approx(read_losses(reference_run), rel=1e-4)
    initial_weights = TrainingModule(make_source_model(), unfreeze_base=False).get_control_weights()

    def read_updates(output):
        """Return the weight deltas, and Adam's first moment, which also exposes a scale error."""
        state = torch.load(output / "checkpoint.pt")
        changes = [weight - initial_weights[key] for key, weight in state["weights"].items()]
        gradients = [x["exp_avg"] for x in state["optimizer"]["state"].values()]
        return [torch.cat([x.flatten() for x in tensors]) for tensors in (changes, gradients)]

    for distributed, single_process in zip(
        read_updates(tmp_path / "run"), read_updates(reference_run), strict=True
    ):
        assert relative_error(distributed, single_process) < 1e-3


def test_directory_dataset_trains_in_bf16_with_workers_and_samples(run_training, tmp_path):
    data = write_dataset(tmp_path / "clips", "ab")
    options = {"mixed_precision": "bf16", "gradient_checkpointing": True, "workers": 1}
    exit_code, stdout, _ = run_training(
        tmp_path / "run", "--steps", 1, "--batch-size", 2, data=data, samples=1, **options
    )
    assert (exit_code, stdout[:18]) == (0, "step 1 of 1: loss ")
    with Image.open(tmp_path / "run/samples/step-000001-0.gif") as sample:
        assert (sample.size, sample.n_frames) == ((256, 128), 3)


def test_corrupt_clips_are_skipped_but_changed_labels_and_nested_output_are_rejected(
    run_training, run_cli, small_model, tmp_path
):
    data, run = write_dataset(tmp_path / "clips", "ab"), tmp_path / "run"
    options = {"data": data, "settings": "validation_fraction = 0"}
    _, _, stderr = run_cli(*build_arguments(run, small_model, **options)[:-1], data / "run")
    assert "choose a directory outside the dataset" in stderr

    (data / "a.mp4").write_bytes(b"")
    with pytest.warns(UserWarning, match="skipped a clip"):
        assert run_training(run, "--steps", 1, samples=1, **options)[0] == 0
    labels = data / "b.json"
    labels.write_text(labels.read_text().replace("ball", "block"))
    assert "data was" in run_training(run, "--steps", 1, **options)[2]

    (data / "b.mp4").write_bytes(b"")
    exit_code, _, stderr = run_training(tmp_path / "other", workers=1, **options)
    assert (exit_code, stderr.count("\n")) == (2, 1)
    assert stderr.startswith("boxrt: data: 10 consecutive clips")


def test_existing_adapter_is_fine_tuned(run_training, tmp_path):
    assert run_training(tmp_path / "run", "--adapter", "shapes", "--steps", 1, module="")[0] == 0
    before, after = (load_file(x / MODULE_WEIGHTS) for x in (BUNDLED["shapes"], tmp_path / "run"))
    max_change = max((after[key] - weight).abs().max() for key, weight in before.items())
    # Adam's first update equals the learning rate.
    assert max_change == pytest.approx(1e-3, rel=0.01)


@pytest.mark.parametrize("layout", ["shapes", "lvd"])
def test_unfrozen_base_is_saved_as_a_full_pipeline(
    run_training, small_model, tmp_path, training_modules, layout
):
    model, output = small_model, tmp_path / "run"
    if layout == "lvd":
        save_lvd(model := tmp_path / "lvd")
        (model / "boxrt.json").write_text('{"width": 16, "height": 16}')
        (model / "scheduler/scheduler_config.json").write_text('{"beta_schedule": "linear"}')
    assert run_training(output, "--steps", 1, model=model, settings="unfreeze_base = true")[0] == 0
    base, written = (Checkpoint.find(x).load(torch.float32) for x in (model, output))
    for name, network in training_modules[0].source.networks.items():
        torch.testing.assert_close(
            written.networks[name].state_dict(), network.state_dict(), rtol=0, atol=0
        )
    assert not torch.equal(written.unet.conv_in.weight, base.unet.conv_in.weight)
    assert torch.equal(written.vae.encoder.conv_in.weight, base.vae.encoder.conv_in.weight)
    assert written.defaults == base.defaults
    assert not json.loads((output / "vae/config.json").read_text())["_name_or_path"]
    assert get_explicit_config(written.scheduler) == get_explicit_config(base.scheduler)
    assert torch.equal(
        *(x.preprocessor.prompt_tokenizer.tokenize("a red ball") for x in (written, base))
    )
    assert generate_frames(model=output).std() > 0


def test_unrelated_files_are_not_overwritten(run_cli, model_directory, tmp_path):
    arguments = build_arguments(model_directory, "shapes")
    before = read_files(tmp_path)
    assert "is not a run directory" in run_cli(*arguments)[2]
    assert "it is a file" in run_cli(*arguments[:-1], model_directory / "boxrt.json")[2]
    assert "create the directory" in run_cli(*arguments[:-1], tmp_path / "no/run")[2]
    assert read_files(tmp_path) == before


def test_cpu_fp16_and_image_to_video_base_are_rejected(run_training, tmp_path):
    output = tmp_path / "run"
    assert "needs a GPU" in run_training(output, mixed_precision="fp16")[2]
    save_i2vgen(tmp_path / "i2v")
    assert "text-to-video base" in run_training(output, model=tmp_path / "i2v")[2]
    assert not output.exists()


def test_module_of_a_frozen_base_is_skipped_without_boxes(reference_run, small_model):
    base = Checkpoint.find(small_model)
    source = replace(base, control=None).load(torch.float32)
    config = RuntimeConfig.resolve("cpu")
    alone = boxrt.Runtime(source.preprocessor, source.create_runner(config), config)
    trained = boxrt.load(small_model, adapter=reference_run, device="cpu")
    arguments = "a red ball", None, Image.new("RGB", (32, 16), "white")
    expected = alone.generate(*arguments, seed=0).frames
    assert (trained.generate(*arguments, seed=0).frames == expected).all()
    assert (trained.generate(*arguments, seed=0, control="adapter").frames != expected).any()
