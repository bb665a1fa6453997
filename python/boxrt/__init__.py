"""Make a video whose objects move where you put boxes."""

from importlib import import_module

from boxrt.errors import (
    BackendError,
    BoxrtError,
    Cancelled,
    ExportError,
    GenerationError,
    InputError,
    ModelError,
    TrainingError,
)

TYPE_CHECKING = False  # importing typing would delay the command's signal handlers
if TYPE_CHECKING:
    from boxrt.perception.scoring import score_video
    from boxrt.request import Request, Video
    from boxrt.request.preview import preview
    from boxrt.runtime import Runtime
    from boxrt.runtime.loading import generate, load
    from boxrt.scene import Scene, Soft, Track
    from boxrt_export.api import export

__version__ = "0.1.0"
__all__ = [
    "BackendError",
    "BoxrtError",
    "Cancelled",
    "ExportError",
    "GenerationError",
    "InputError",
    "ModelError",
    "Request",
    "Runtime",
    "Scene",
    "Soft",
    "Track",
    "TrainingError",
    "Video",
    "export",
    "generate",
    "load",
    "preview",
    "score_video",
]

# Imported on first use, because torch and diffusers take seconds to import.
_LAZY_MODULES = {
    "export": "boxrt_export.api",
    "generate": "boxrt.runtime.loading",
    "load": "boxrt.runtime.loading",
    "preview": "boxrt.request.preview",
    "Request": "boxrt.request",
    "Runtime": "boxrt.runtime",
    "Scene": "boxrt.scene",
    "score_video": "boxrt.perception.scoring",
    "Soft": "boxrt.scene",
    "Track": "boxrt.scene",
    "Video": "boxrt.request",
}


def __getattr__(name: str) -> object:
    if name in ("media", "scene"):
        return import_module(f"boxrt.{name}")
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'boxrt' has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
