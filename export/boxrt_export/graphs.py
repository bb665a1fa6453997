"""A model's four graphs, traced from the same code that the PyTorch backends run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from boxrt.bundle.manifest import GraphEntry, TensorType
from boxrt.bundle.tensor_names import (
    BOOST,
    BOX_LAYERS,
    INPUT_NAMES,
    REGION_NAMES,
    STEP_NAMES,
    TIMESTEP,
    deserialize_inputs,
)
from boxrt.families.unet3d.conditioning import ConditioningInputs
from boxrt.families.unet3d.engine import StepConditioning, lower
from boxrt.families.unet3d.source_model import SourceModel
from boxrt.families.unet3d.vae import Vae
from boxrt_export.sample import Examples
from boxrt_export.stage import stage
from boxrt_kernels.op import Runner
from boxrt_kernels.regions import Regions


class _Traceable(nn.Module):
    def __init__(self, function: Callable[..., Sequence[Tensor]], networks: Sequence[nn.Module]):
        super().__init__()
        self.function, self.networks = function, nn.ModuleList(networks)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(output.contiguous() for output in self.function(*inputs))


@dataclass(frozen=True)
class Graph:
    name: str
    program: ExportedProgram
    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]

    @classmethod
    def trace(
        cls,
        name: str,
        function: Callable[..., Sequence[Tensor]],
        inputs: Mapping[str, TensorType],
        outputs: Sequence[str],
        device: torch.device,
        networks: Sequence[nn.Module] = (),
    ) -> Self:
        examples = tuple(tensor_type.zeros(device) for tensor_type in inputs.values())
        with stage(f"trace the {name} graph"), torch.no_grad():
            program = torch.export.export(_Traceable(function, networks).eval(), examples)
        results = (
            TensorType.from_tensor(node.meta["val"]) for node in program.graph.output_node().args[0]
        )
        return cls(name, program, dict(inputs), dict(zip(outputs, results, strict=True)))

    def entry(self, file: str) -> GraphEntry:
        return GraphEntry(file=file, inputs=self.inputs, outputs=self.outputs)


def trace_networks(
    source: SourceModel, examples: Examples, device: torch.device, run: Runner
) -> Iterator[Graph]:
    """Yields each graph so that it is written before the next. Frees `source`'s U-Net."""
    engine = lower(source.unet, device, source.unet.dtype)
    nn.Module.to(source.unet, "meta")  # the compilers make their own copies
    networks = [net.to(device) for net in (source.text_encoder, source.box_encoder) if net]
    vae = Vae(source.vae.to(device))
    conditioning_types = {name: examples[name] for name in INPUT_NAMES.values() if name in examples}
    step_names = [name for name in STEP_NAMES if name in examples]
    layers = len(engine.spatial_transformers)
    text_names = [f"text_keys_{layer}" for layer in range(layers)]
    box_names = [f"box_keys_{layer}" for layer in range(layers) if source.box_encoder]
    region_names = REGION_NAMES if INPUT_NAMES["region_boxes"] in conditioning_types else ()
    key_names = [*text_names, *box_names, *region_names]

    def condition(*given: Tensor) -> Sequence[Tensor]:
        keys = engine.encode_conditioning(
            source.conditioning_encoder(
                ConditioningInputs(
                    **deserialize_inputs(dict(zip(conditioning_types, given, strict=True)))
                )
            )
        )
        return *keys.text, *keys.boxes, *(keys.regions or ())

    def step(latents: Tensor, *others: Tensor) -> Sequence[Tensor]:
        given = dict(zip([*step_names, *key_names], others, strict=True))
        keys = StepConditioning(
            text=tuple(given[name] for name in text_names),
            boxes=tuple(given[name] for name in box_names),
            regions=Regions(*(given[name] for name in region_names)) if region_names else None,
            boost=given.get(BOOST),
            box_gate=given.get(BOX_LAYERS),
        )
        return [engine.step(run, latents, engine.embed_timesteps(given[TIMESTEP])[0], keys).float()]

    def encode(image: Tensor) -> Sequence[Tensor]:
        return [vae.encode(image)]

    def take(*names: str) -> dict[str, TensorType]:
        return {name: examples[name] for name in names}

    yield (
        keys := Graph.trace("condition", condition, conditioning_types, key_names, device, networks)
    )
    step_inputs = take("latents", *step_names) | keys.outputs
    yield Graph.trace("step", step, step_inputs, ["prediction"], device)
    yield Graph.trace("encode", encode, take("image"), ["image_latent"], device, [vae.network])
    frames = "frames", "frame_means"
    yield Graph.trace("decode", vae.decode, take("frame_latents"), frames, device, [vae.network])
