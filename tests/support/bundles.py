"""Helpers for tests that modify a bundle, or save a model to export."""

import json
import os
from pathlib import Path

from safetensors.torch import save_file

from boxrt.bundle.directory import describe_file
from boxrt_export import api

# Adding this directory to `sys.path` provides a stub of the module `tensorrt`.
FULL_TENSORRT = Path(__file__).with_name("full_tensorrt")


def export_in_process(monkeypatch):
    """Traces without a subprocess, whose imports take seconds. Engines still build in one."""
    monkeypatch.setattr(api, "run_in_subprocess", lambda action, function: function())


def edit_manifest(directory, **changes):
    path = directory / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def flip_one_byte(path):
    """Preserve the file's size and modification time."""
    before, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0x40
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def update_manifest_hashes(directory):
    """Make the manifest match modified files, to simulate an incorrect export."""
    files = json.loads((directory / "manifest.json").read_text())["files"]
    edit_manifest(directory, files={name: dict(describe_file(directory / name)) for name in files})


def save_model(source, directory):
    control = {f"box_encoder.{key}": x for key, x in source.box_encoder.state_dict().items()}
    control |= {f"unet.{key}": x for key, x in source.unet.state_dict().items() if "fuser" in key}
    for module in list(source.unet.modules()):
        if hasattr(module, "fuser"):
            del module.fuser
    index = {}
    for component in ("unet", "vae", "text_encoder", "tokenizer", "scheduler"):
        value = getattr(source, component)
        value.save_pretrained(directory / component)
        index[component] = [type(value).__module__.partition(".")[0], type(value).__name__]
    (directory / "model_index.json").write_text(json.dumps(index))
    (directory / "boximator").mkdir()
    (directory / "boximator/config.json").write_text(source.box_encoder.config.model_dump_json())
    save_file(control, directory / "boximator/model.safetensors")
