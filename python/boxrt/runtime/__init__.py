"""Model loading, request batching and futures."""

from boxrt.runtime.runtime import Runtime

__all__ = ["Runtime"]
