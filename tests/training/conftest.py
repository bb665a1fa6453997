import json
import multiprocessing
import shutil
from dataclasses import replace

import pytest
import torch
from accelerate.state import AcceleratorState

from boxrt.families.unet3d.checkpoint import Checkpoint
from boxrt.hub.registry import BUNDLED
from boxrt.training.config import NewModuleConfig, TrainingConfig
from boxrt.training.initialization import attach_new_module
from boxrt.training.run import train
from training.runs import build_arguments, write_config


@pytest.fixture(scope="session", autouse=True)
def preload_fork_server():
    """Data loader workers and distributed ranks then share one import of torch and diffusers."""
    multiprocessing.set_forkserver_preload(["boxrt.training.run"])


@pytest.fixture(autouse=True)
def reset_accelerate_state():
    """accelerate stores the precision and the process group in a process-wide singleton."""
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="session")
def make_source_model():
    """A factory for the bundled base model with a small, newly initialised module."""

    def make(**module_config):
        base = replace(Checkpoint.find("shapes"), control=None).load(torch.float32)
        return attach_new_module(
            base, NewModuleConfig(token_dim=16, hidden_dim=16, **module_config), seed=0
        )

    return make


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """The bundled model with a small default size, at which a training step is cheap."""
    directory = shutil.copytree(BUNDLED["shapes"], tmp_path_factory.mktemp("small") / "model")
    defaults = {"width": 32, "height": 16, "num_frames": 3, "num_inference_steps": 2}
    (directory / "boxrt.json").write_text(json.dumps(defaults))
    return directory


@pytest.fixture(scope="session")
def create_run(tmp_path_factory, small_model):
    """A factory for completed runs that several tests share."""

    def create(data="shapes"):
        AcceleratorState._reset_state(reset_partial_state=True)
        output = tmp_path_factory.mktemp("shared") / "run"
        config = TrainingConfig.load(write_config(output.parent, checkpoint_every=4))
        train(small_model, data, output, config, cpu=True)
        return output

    return create


@pytest.fixture(scope="session")
def reference_run(create_run):
    return create_run()


@pytest.fixture
def run_training(run_cli, small_model):
    """Run `boxrt train`. Keywords are those of `build_arguments`."""

    def run(output, *flags, model=small_model, **options):
        return run_cli(*build_arguments(output, model, **options), *flags)

    return run
