import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch

from boxrt.bundle.directory import Bundle
from random_model import random_model
from support.bundles import save_model


def get_process_tree_rss(process):
    total = 0
    with suppress(psutil.NoSuchProcess):
        for member in (process, *process.children(recursive=True)):
            total += member.memory_info().rss
    return total


def write_modelscope(directory):
    source = random_model("modelscope")
    for network in source.networks.values():
        torch.nn.Module.to(network, torch.float16)
    save_model(source, directory)


@pytest.mark.slow
def test_modelscope_exports_and_builds_within_16_gb(tmp_path):
    write_modelscope(tmp_path / "model")
    flags = "--model", "model", "--format", "tensorrt", "--cards", "sm80,sm89", "-o", "bundle"
    start_time, peak_rss = time.perf_counter(), 0
    with subprocess.Popen(
        [sys.executable, "-m", "boxrt", "export", *flags], cwd=tmp_path
    ) as export:
        process = psutil.Process(export.pid)
        while export.poll() is None:
            peak_rss = max(peak_rss, get_process_tree_rss(process))
            time.sleep(0.05)
    print(f"{time.perf_counter() - start_time:.0f} s, with a peak of {peak_rss / 1e9:.1f} GB")

    assert export.returncode == 0
    manifest = Bundle.read(tmp_path / "bundle").manifest
    assert manifest.tensors["prediction"].shape == (2, 4, 16, 32, 32)
    assert 2.5e9 < manifest.files["step.engine"].size < 3.5e9
    assert 3e9 < peak_rss < 16e9
