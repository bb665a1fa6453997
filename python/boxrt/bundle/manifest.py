"""manifest.json: a bundle's files, its graphs' inputs and outputs, and its targets."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from boxrt.backends.runtime_config import get_dtype_name
from boxrt.families.unet3d.adapters import AdapterConfig
from boxrt.generation_config import GenerationConfig

MANIFEST, SAMPLE, TOKENIZER = "manifest.json", "sample.safetensors", "tokenizer"
VERSION = 1
NETWORK_GRAPHS = "condition", "step", "encode", "decode"

Format = Literal["onnx", "tensorrt", "native"]
Precision = Literal["float16", "float32"]
# No path component starts with a dot, so no path leaves the bundle.
FileName = Annotated[str, Field(pattern=r"^(\w[\w.-]*/)?\w[\w.-]*$")]


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class TensorType(_FrozenModel):
    dtype: Literal[Precision, "int32", "uint8", "bool"]
    shape: tuple[PositiveInt, ...]

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> Self:
        return cls.model_validate({"dtype": get_dtype_name(tensor.dtype), "shape": tensor.shape})

    def zeros(self, device: torch.device) -> Tensor:
        return torch.zeros(self.shape, dtype=getattr(torch, self.dtype), device=device)


class GraphEntry(_FrozenModel):
    """Tensors are in calling order. One name means one tensor in all of a bundle's graphs."""

    file: FileName
    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]

    @property
    def tensors(self) -> dict[str, TensorType]:
        return self.inputs | self.outputs


class FileEntry(_FrozenModel):
    size: NonNegativeInt
    sha256: str


class Manifest(_FrozenModel):
    version: Literal[1] = 1
    format: Format
    model: str
    dtype: Precision
    batch_size: PositiveInt
    defaults: GenerationConfig  # whose size is the only one that the graphs take
    targets: tuple[str, ...]  # such as "sm80" or "AVX2"; empty if it runs anywhere
    libraries: dict[str, str]  # the versions that wrote it
    weights: dict[str, str]  # a SHA-256 for each of the source model's networks
    control: AdapterConfig | None
    scheduler: dict[str, Any]
    graphs: dict[str, GraphEntry]
    files: dict[FileName, FileEntry]

    @model_validator(mode="after")
    def _require_parts(self) -> Self:
        if missing := [name for name in NETWORK_GRAPHS if name not in self.graphs]:
            raise ValueError(f"it lists no {missing[0]} graph")
        required = SAMPLE, *(graph.file for graph in self.graphs.values())
        if missing := [name for name in required if name not in self.files]:
            raise ValueError(f"it does not list the file {missing[0]}")
        batch_size, _, frames, *_ = self.tensors["latents"].shape
        height, width, _ = self.tensors["image"].shape
        declared = (
            self.batch_size,
            self.defaults.num_frames,
            self.defaults.width,
            self.defaults.height,
        )
        if declared != (batch_size, frames, width, height):
            raise ValueError(
                f"its graphs take {batch_size} video(s) of {frames} frames at {width}x{height}, "
                "and only a new export changes that"
            )
        return self

    @property
    def tensors(self) -> dict[str, TensorType]:
        return collect_tensors(self.graphs)

    @property
    def network_graphs(self) -> dict[str, GraphEntry]:
        """The graphs that Python runs. A native bundle's update graph is for the C library."""
        return {name: self.graphs[name] for name in NETWORK_GRAPHS}

    def summary(self) -> str:
        size, megabytes = self.defaults, sum(file.size for file in self.files.values()) / 1e6
        targets = f" for {', '.join(self.targets)}" if self.targets else ""
        return (
            f"{self.format} in {self.dtype}{targets}, "
            f"{size.num_frames} frames of {size.width}x{size.height}, {megabytes:,.0f} MB"
        )


def collect_tensors(graphs: Mapping[str, GraphEntry]) -> dict[str, TensorType]:
    return {
        name: tensor_type
        for graph in graphs.values()
        for name, tensor_type in graph.tensors.items()
    }
