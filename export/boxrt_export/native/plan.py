"""plan.pt: the C library's configuration, in a format that libtorch reads."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from boxrt.bundle.manifest import VERSION, GraphEntry, collect_tensors
from boxrt.families.unet3d.preprocessor import UNetPreprocessor
from boxrt.families.unet3d.vae import compute_chunk_starts
from boxrt_export.native.update import compute_step_table

PLAN = "plan.pt"
MAX_STEPS = 100  # every count up to this has a table, and so has the bundle's default


def write_plan(
    directory: Path,
    preprocessor: UNetPreprocessor,
    graphs: Mapping[str, GraphEntry],
    device: torch.device,
    targets: Sequence[str],
) -> None:
    defaults, tokenizer, tensors = (
        preprocessor.defaults,
        preprocessor.prompt_tokenizer.tokenizer,
        collect_tensors(graphs),
    )
    counts = {*range(1, MAX_STEPS + 1), defaults.num_inference_steps}
    negative_ids = preprocessor.prompt_tokenizer.tokenize(
        defaults.negative_prompt, "negative_prompt"
    )
    plan = {
        "version": VERSION,
        "torch": [int(part) for part in torch.__version__.split(".")[:2]],
        "device": device.type,
        "targets": list(targets),
        "fps": float(defaults.fps),
        "guidance_scale": float(defaults.guidance_scale),
        "negative_prompt": negative_ids.tolist(),
        "num_inference_steps": defaults.num_inference_steps,
        "vocabulary": len(tokenizer),
        "start_token": tokenizer.bos_token_id,
        "end_token": tokenizer.eos_token_id,
        "pad_token": tokenizer.pad_token_id,
        "part_starts": compute_chunk_starts(defaults.num_frames, tensors["frames"].shape[0]),
        "tables": {
            n: compute_step_table(preprocessor, n)
            for n in counts
            if preprocessor.noise_schedule.supports_steps("ddim", n)
        },
        # A broadcast scalar stores a tensor's dtype and shape.
        "tensors": {
            name: torch.zeros((), dtype=getattr(torch, tensor_type.dtype)).expand(tensor_type.shape)
            for name, tensor_type in tensors.items()
        },
        "graphs": {
            name: {
                "file": graph.file,
                # For older C libraries, which cannot read a pickled integer from 2 ** 31 on.
                "size": float((directory / graph.file).stat().st_size),
                "inputs": list(graph.inputs),
                "outputs": list(graph.outputs),
            }
            for name, graph in graphs.items()
        },
    }
    torch.save(plan, directory / PLAN)
