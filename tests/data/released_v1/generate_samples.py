"""Writes samples.tar.xz. Run it against commit 1c86826 only; see README.md."""

import io
import json
import re
import shutil
import sys
import tarfile
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from diffusers import AutoencoderKL, DDIMScheduler, Transformer2DModel, UNet3DConditionModel
from diffusers.models.attention import GatedSelfAttentionDense
from diffusers.models.embeddings import GLIGENTextBoundingboxProjection
from PIL import Image
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

import boxrt
from boxrt import Scene, Soft, Track
from boxrt.cli import main as cli_main
from boxrt.data.folder import FolderData

ARCHIVE = Path(__file__).resolve().with_name("samples.tar.xz")
CHANNELS, HEAD_DIM = 8, 4
# With these and a high guidance_scale, boxes change pixels by tens of levels instead of 1 or 2.
AMPLIFIED_WEIGHTS = re.compile(r"(\.attentions\.\d\.proj_out|fuser\.attn\.to_(q|out\.0))\.weight")
# Every value differs from boxrt's default, so that a field that is not read changes the result.
GENERATION_DEFAULTS = {
    "version": 1,
    "width": 24,
    "height": 16,
    "num_frames": 3,
    "fps": 6,
    "sampler": "dpmsolver++",
    "num_inference_steps": 5,
    "guidance_scale": 15,
    "phrase_share": 0.5,
}
TRAINING_CONFIG = """\
seed = 3
batch_size = 2
optimizer = "{optimizer}"
unfreeze_base = {unfreeze_base}
no_boxes_share = 0.2
no_text_share = 0.15
first_frame_share = 0.6

[module]
slots = 3
token_dim = 8
hidden_dim = 8

[[stages]]
steps = 4
rate = {rate}
warm_up = 1
soft_share = 0.5
frames = 2

[execution]
checkpoint_every = 2
samples = 0
"""
CONTROL_METHODS = {
    "boximator_bundle": ["adapter", "drag"],
    "lvd_bundle": ["adapter", "phrase", "drag"],
    "phrase_bundle": ["phrase", "drag"],
    "module_run": ["adapter"],
    "pipeline_run": ["phrase"],
}


class InterruptingStream(io.StringIO):
    """Interrupts `boxrt train` when it reports its first checkpoint."""

    def write(self, text):
        if text.startswith("step 2 of 4"):
            raise KeyboardInterrupt
        return super().write(text)


def run_cli(command_line, expected_exit_code=0):
    sys.argv = ["boxrt", *command_line.split()]
    try:
        cli_main()
    except SystemExit as error:
        if error.code != expected_exit_code:
            raise


@torch.no_grad()
def randomize_weights(network):
    """Ternary weights, because they compress well. No gate or output layer stays at zero."""
    for name, weight in network.named_parameters():
        if weight.ndim > 1:
            weight.copy_(torch.randint(-1, 2, weight.shape) * weight[0].numel() ** -0.5)
        elif "alpha" in name:
            weight.fill_(1)
        if AMPLIFIED_WEIGHTS.search(name):
            weight.mul_(4)
    return network


def add_lvd_layers(unet):
    for module in list(unet.modules()):
        if isinstance(module, Transformer2DModel):
            module.transformer_blocks[0].fuser = GatedSelfAttentionDense(
                CHANNELS, CHANNELS, CHANNELS // HEAD_DIM, HEAD_DIM
            )
    unet.position_net = GLIGENTextBoundingboxProjection(CHANNELS, CHANNELS)


def write_model(directory, *, with_lvd):
    torch.manual_seed(0)
    tokenizer = CLIPTokenizer.from_pretrained(Path(boxrt.__path__[0], "model/shapes/tokenizer"))
    text_config = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=CHANNELS,
        intermediate_size=CHANNELS,
        num_hidden_layers=1,
        num_attention_heads=CHANNELS // HEAD_DIM,
        max_position_embeddings=tokenizer.model_max_length,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(CHANNELS,) * 3,
        norm_num_groups=2,
    )
    unet = UNet3DConditionModel(
        down_block_types=("CrossAttnDownBlock3D",),
        up_block_types=("UpBlock3D",),
        block_out_channels=(CHANNELS,),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=CHANNELS,
        attention_head_dim=HEAD_DIM,
    )
    if with_lvd:
        add_lvd_layers(unet)
    components = {
        "unet": randomize_weights(unet),
        "vae": randomize_weights(vae),
        "text_encoder": randomize_weights(CLIPTextModel(text_config)),
        "tokenizer": tokenizer,
        "scheduler": DDIMScheduler(clip_sample=False, prediction_type="v_prediction"),
    }
    index = {}
    for name, component in components.items():
        component.save_pretrained(directory / name)
        index[name] = [type(component).__module__.partition(".")[0], type(component).__name__]
    (directory / "model_index.json").write_text(json.dumps(index))
    (directory / "boxrt.json").write_text(json.dumps(GENERATION_DEFAULTS))


def write_scenes():
    Scene(
        [
            {0: (0, 0.2, 0.2, 0.6), -1: (0.1, 0.4, 0.3, 0.9)},
            {0: (0.7, 0.5, 0.9, 0.9), -1: Soft(0.6, 0.1, 1, 0.6)},
        ]
    ).save("separate.json")
    ball = Track({0: (0.1, 0.2, 0.4, 0.6), -1: (0.5, 0.1, 0.9, 0.5)}, phrase="a red ball")
    block = Track({0: (0.6, 0.5, 0.9, 0.9), -1: Soft(0.1, 0.5, 0.6, 1)}, phrase="a blue block")
    Scene([ball, block]).save("fractions.json")
    tracks = [
        Track({0: (10, 20, 40, 60)}, path=[(80, 30), (150, 70)], color=(0.9, 0.2, 0.1)),
        Track({0: Soft(100, 0, 200, 50), 2: None}, phrase="un éléphant"),
    ]
    Scene(tracks, units="pixels", canvas=(200, 100), margin="random").save("pixels.json")


def write_dataset():
    """Two clips of a square that moves right by 2 pixels per frame."""
    for name in "videos", "captions", "tracks":
        Path(name).mkdir()
    frames = np.full((8, 32, 48, 3), 40, np.uint8)
    for index, frame in enumerate(frames):
        frame[8:24, 2 * index : 2 * index + 16] = 230, 40, 40
    Image.fromarray(frames[2]).resize((24, 16)).save("first_frame.png")
    images = [Image.fromarray(frame) for frame in frames]
    images[0].save("videos/square.gif", save_all=True, append_images=images[1:], duration=250)
    Path("captions/square.txt").write_text("a red block\n")
    # MOT counts frames and pixels from 1. The last frame has no box.
    rows = (f"{index + 1},1,{2 * index + 1},9,16,16,1,-1,-1,-1\n" for index in range(7))
    Path("tracks/square.txt").write_text("".join(rows))
    run_cli("annotate videos --captions captions --tracks tracks --frames 4 -o dataset")
    np.save("expected/dataset.npy", [clip.frames for clip in FolderData("dataset")])


def write_training_run(name, scratch_directory, **settings):
    """Stores the run after 2 of 4 steps, and the losses of a copy that ran to completion."""
    Path(f"{name}.toml").write_text(TRAINING_CONFIG.format(**settings))
    command_line = f"train --model base_model --data dataset --config {name}.toml --cpu -o"
    with redirect_stdout(InterruptingStream()):
        run_cli(f"{command_line} {name}", expected_exit_code=130)
    completed_run = shutil.copytree(name, scratch_directory / name)
    run_cli(f"{command_line} {completed_run}")
    shutil.copy(completed_run / "losses.csv", f"expected/{name}-losses.csv")


def write_expected_frames(name, sampler=None, **load_options):
    runtime = boxrt.load(**{"model": name} | load_options, device="cpu")
    for control in CONTROL_METHODS[name]:
        prompt = "a red ball and a blue block"
        scene = "separate.json" if control == "drag" else "fractions.json"
        video = runtime.generate(
            prompt, scene, "first_frame.png", control=control, sampler=sampler, seed=1
        )
        np.save(f"expected/{name}-{control}.npy", video.frames)


def write_samples(scratch_directory):
    Path("expected").mkdir()
    write_scenes()
    write_dataset()
    write_model(Path("base_model"), with_lvd=False)
    write_model(scratch_directory / "lvd", with_lvd=True)
    # The module's rate is high so that its boxes change the frames after only 2 steps.
    runs = {
        "module_run": {"optimizer": "adam", "unfreeze_base": "false", "rate": 0.25},
        "pipeline_run": {"optimizer": "muon", "unfreeze_base": "true", "rate": 0.05},
    }
    for name, settings in runs.items():
        write_training_run(name, scratch_directory, **settings)
    write_expected_frames("module_run", sampler="ddim", model="base_model", adapter="module_run")
    write_expected_frames("pipeline_run")
    bundles = {
        "boximator_bundle": {"model": "base_model", "adapter": "module_run"},
        "lvd_bundle": {"model": scratch_directory / "lvd", "control": "phrase", "batch_size": 2},
        "phrase_bundle": {"model": "base_model"},
    }
    for name, options in bundles.items():
        boxrt.export(output=name, format="onnx", dtype="float32", **options)
        write_expected_frames(name)


def remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    with TemporaryDirectory() as samples, TemporaryDirectory() as scratch, chdir(samples):
        write_samples(Path(scratch))
        with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
            archive.add(".", filter=remove_owner)


if __name__ == "__main__":
    main()
