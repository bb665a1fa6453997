"""Builds the arguments of small training runs, and reads their outputs."""

import json
import os
import sys
from datetime import timedelta

import numpy as np
import torch

from boxrt.cli import main
from boxrt.data import LabelledClip
from boxrt.data.folder import write_clip

MODULE_WEIGHTS = "boximator/model.safetensors"
SMALL_MODULE_TOML = "[module]\ntoken_dim = 16\nhidden_dim = 16"
STAGES_TOML = """
[[stages]]
steps = 2
rate = 3e-3
warm_up = 1
frames = 1
[[stages]]
steps = 2
rate = 1e-3
warm_up = 1
frames = 2
self_tracking = false
"""


def write_config(directory, settings="", module=SMALL_MODULE_TOML, **execution):
    execution = {"checkpoint_every": 1, "samples": 0, "gradient_checkpointing": False} | execution
    lines = [f"{name} = {json.dumps(value)}" for name, value in execution.items()]
    sections = ["batch_size = 3", settings, module, STAGES_TOML, "[execution]", *lines]
    (directory / "config.toml").write_text("\n".join(sections))
    return directory / "config.toml"


def build_arguments(output, model, data="shapes", **options):
    config = write_config(output.parent, **options)
    return ["train", "--model", model, "--data", data, "--config", config, "--cpu", "-o", output]


def run_rank(rank, init_method, arguments):
    """Run the CLI as one of two processes. A launcher's rendezvous would listen on a port."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", OMP_NUM_THREADS="1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", init_method, timedelta(minutes=5), 2, rank)
    sys.argv = ["boxrt", *map(str, arguments)]
    main()


def write_dataset(directory, names):
    """Each clip has distinct frames and the same labels."""
    boxes = np.tile(np.float32([0.25, 0.25, 0.75, 0.75]), (3, 1, 1))
    for name in names:
        frames = np.random.default_rng(list(name.encode())).integers(0, 256, (3, 16, 16, 3), "u1")
        clip = LabelledClip(name, frames, "a red ball", ("a red ball",), boxes)
        write_clip(directory, clip, fps=4, origin={})
    return directory


def read_losses(output):
    return np.loadtxt(output / "losses.csv", delimiter=",", skiprows=1, ndmin=2)[:, 1]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_same_run(output, other):
    assert (output / MODULE_WEIGHTS).read_bytes() == (other / MODULE_WEIGHTS).read_bytes()
    assert np.array_equal(read_losses(output), read_losses(other))
