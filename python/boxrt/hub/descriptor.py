"""What validation and the server know about a model. It needs neither torch nor weights."""

from dataclasses import dataclass

from boxrt.errors import InputError
from boxrt.generation_config import GenerationConfig
from boxrt.options import ControlMethod, Sampler


@dataclass(frozen=True)
class LatentGeometry:
    """The VAE encodes frame 0 alone, and then `temporal_scale` frames into each latent frame."""

    channels: int
    spatial_scale: int  # pixels along one side of a latent cell
    temporal_scale: int = 1
    patch_size: int = 1  # latent cells along one side of a token

    @property
    def size_multiple(self) -> int:
        return self.spatial_scale * self.patch_size

    def get_latent_frame(self, frame_index: int) -> int:
        return -(-frame_index // self.temporal_scale)

    def get_latent_shape(self, settings: GenerationConfig) -> tuple[int, int, int, int]:
        """[channels, latent frames, h, w]."""
        frame_count, scale = self.get_latent_frame(settings.num_frames - 1) + 1, self.spatial_scale
        return self.channels, frame_count, settings.height // scale, settings.width // scale

    def get_video_size(self, latent_shape: tuple[int, ...]) -> dict[str, int]:
        """The inverse of `get_latent_shape`, as options."""
        _, frame_count, height, width = latent_shape
        return {
            "num_frames": (frame_count - 1) * self.temporal_scale + 1,
            "height": height * self.spatial_scale,
            "width": width * self.spatial_scale,
        }

    def validate_size(self, settings: GenerationConfig) -> None:
        for name, side in ("width", settings.width), ("height", settings.height):
            if padding := -side % self.size_multiple:
                raise InputError(
                    f"{name}: got {side}; it must be a multiple of {self.size_multiple}, "
                    f"such as {side + padding}"
                )
        if padding := (1 - settings.num_frames) % self.temporal_scale:
            raise InputError(
                f"num_frames: got {settings.num_frames}; it must be 1 plus a multiple of "
                f"{self.temporal_scale}, such as {settings.num_frames + padding}"
            )


@dataclass(frozen=True)
class AdapterInfo:
    """The capabilities of a model's trained box layers."""

    kind: str
    slots: int  # the maximum number of objects
    uses_soft_boxes: bool = False
    requires_phrases: bool = False
    default_step_fraction: float | None = None  # None if it must run on every step


@dataclass(frozen=True)
class ModelDescriptor:
    name: str
    defaults: GenerationConfig
    geometry: LatentGeometry
    samplers: tuple[Sampler, ...]
    control_methods: tuple[ControlMethod, ...]
    adapter: AdapterInfo | None = None
    max_phrase_objects: int = 0  # 0 if control by phrase is unavailable
    requires_first_frame: bool = False
    # Set for a bundle, whose graphs accept only this batch size and the size in `defaults`.
    fixed_batch_size: int | None = None

    def __post_init__(self) -> None:
        """Resolve `defaults.adapter_step_fraction`, which is None unless the adapter has one."""
        fraction = self.adapter.default_step_fraction if self.adapter else None
        fraction = fraction and (self.defaults.adapter_step_fraction or fraction)
        defaults = self.defaults.model_copy(update={"adapter_step_fraction": fraction})
        object.__setattr__(self, "defaults", defaults)
