"""The metrics that are independent of boxes: CLIP similarity and FVD."""

import warnings
from pathlib import Path

import numpy as np
import torch
from transformers import CLIPModel

from boxrt.errors import ModelError
from boxrt.files import StrPath, expand_path
from boxrt.media.encoders import Frames
from boxrt.perception.boxes import Floats
from boxrt.perception.pretrained import (
    guard_model_load,
    load_cached_first,
    load_processor,
    load_strict,
)


class ClipSimilarity:
    """The mean cosine similarity between the CLIP embeddings of a caption and of each frame."""

    def __init__(self, name: str, device: torch.device) -> None:
        def load_from_source(source: str) -> None:
            self._processor = load_processor(source)
            self._model = load_strict(CLIPModel, source, device, dtype=torch.float32)

        with guard_model_load("CLIP model", name):
            load_cached_first(name, load_from_source)

    @torch.inference_mode()
    def __call__(self, frames: Frames, caption: str) -> float:
        inputs = self._processor(
            images=list(frames),
            text=[caption],
            truncation=True,
            max_length=self._model.config.text_config.max_position_embeddings,
            return_tensors="pt",
        )
        outputs = self._model(**inputs.to(self._model.device))
        return float((outputs.image_embeds @ outputs.text_embeds.T).mean())


class I3dFeatures:
    """Extracts a clip's features with a TorchScript I3D that has StyleGAN-V's interface."""

    def __init__(self, path: StrPath, device: torch.device) -> None:
        self._path, self._device = path, device
        with guard_model_load("I3D file", str(path)):
            self._model = _load_torchscript(expand_path(path), device).eval()

    @torch.inference_mode()
    def __call__(self, frames: Frames) -> Floats:
        video = torch.tensor(frames, device=self._device).permute(3, 0, 1, 2)[None]
        try:
            features = self._model(
                video.float().contiguous(), rescale=True, resize=True, return_features=True
            )
        except RuntimeError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise ModelError(
                f"the I3D file {self._path} failed on {len(frames)} frames ({cause}); use "
                "StyleGAN-V's i3d_torchscript.pt, and clips of 16 frames"
            ) from error
        return np.asarray(features[0].cpu(), np.float64)


def _load_torchscript(path: Path, device: torch.device) -> torch.nn.Module:
    """The reference I3D is published as TorchScript, whose public loader torch 2.16 removed."""
    from torch.jit._serialization import load

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`torch.jit.load` is")
        module: torch.nn.Module = load(path, map_location=device)
    return module


def compute_frechet_distance(a: Floats, b: Floats) -> float:
    """Return the Fréchet distance between Gaussians fitted to two [samples, features] arrays."""
    # x and y are factors of the covariances. The nuclear norm of x @ y.T equals the trace of the
    # usual matrix square root, which is ill-conditioned with fewer samples than features.
    x, y = (
        np.linalg.qr((features - features.mean(0)) / np.sqrt(len(features) - 1)).R
        for features in (a, b)
    )
    covariance_term = np.sum(x**2) + np.sum(y**2) - 2 * np.linalg.norm(x @ y.T, "nuc")
    return float(np.sum((a.mean(0) - b.mean(0)) ** 2) + covariance_term)
