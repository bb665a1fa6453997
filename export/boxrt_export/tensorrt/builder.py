"""Builds one engine. It may crash, so it always runs in a subprocess."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from boxrt.bundle.tensorrt_library import TensorRT, read_cache, write_cache
from boxrt.errors import ExportError


def build_engine(
    module: str, architectures: Sequence[int], onnx: Path, engine: Path, plugins: int = 0
) -> str:
    """`plugins` is how many nodes the plugin is to take. Returns TensorRT's version."""
    trt = TensorRT(module, ExportError)
    builder = trt.require(trt.api.Builder(trt.logger), "start")
    config = trt.require(builder.create_builder_config(), "start")
    if trt.is_rtx:
        configure_rtx(trt, config, architectures)
    if plugins:
        from boxrt_export.tensorrt.plugin import register_box_attention

        register_box_attention(*architectures, on_error=trt.errors.append)

    typed = 1 << int(trt.api.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = trt.require(builder.create_network(typed), "make a network")
    parser = trt.api.OnnxParser(network, trt.logger)
    if not (parsed := parser.parse_from_file(str(onnx))):
        trt.errors += [str(parser.get_error(index)) for index in range(parser.num_errors)]
    trt.require(parsed, f"read {onnx.name}")
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    if sum(layer.type == trt.api.LayerType.PLUGIN_V3 for layer in layers) != plugins:
        raise ExportError(
            f"{trt.name} did not use the box attention plugin; export with --no-plugin"
        )
    _allow_unfused_attention(trt, layers)

    # RTX times nothing while it builds.
    timings_file = trt.cache_file("timings", f"sm{architectures[0]}")
    timings = None if trt.is_rtx else _attach_timings(trt, config, timings_file)
    plan = trt.require(builder.build_serialized_network(network, config), f"build {onnx.name}")
    engine.write_bytes(plan)
    if timings is not None:
        write_cache(timings_file, trt.require(timings.serialize(), "save its timings"))
    return str(trt.api.__version__)


def configure_rtx(trt: TensorRT, config: Any, architectures: Sequence[int]) -> None:
    # Otherwise the engine may allocate memory while it runs, which prevents CUDA graph capture.
    config.set_flag(trt.api.BuilderFlag.REQUIRE_USER_ALLOCATION)
    config.num_compute_capabilities = len(architectures)
    for index, sm in enumerate(architectures):
        capability = getattr(trt.api.ComputeCapability, f"SM{sm}")
        trt.require(config.set_compute_capability(capability, index), f"build for sm{sm}")


def _allow_unfused_attention(trt: TensorRT, layers: Sequence[Any]) -> None:
    """Or the build fails where no fused kernel fits, as for the VAE's wide head and in float32."""
    for layer in layers:
        if layer.type == trt.api.LayerType.ATTENTION_INPUT:
            layer.__class__ = trt.api.IAttentionInputLayer  # its bindings' way to downcast
            layer.attention.decomposable = True


def _attach_timings(trt: TensorRT, config: Any, path: Path) -> Any:
    stored = config.create_timing_cache(read_cache(path))
    if stored is not None and config.set_timing_cache(stored, False):
        return stored
    trt.errors.clear()  # the cache is corrupt, or from another GPU model
    fresh = trt.require(config.create_timing_cache(b""), "make a timing cache")
    trt.require(config.set_timing_cache(fresh, False), "use a timing cache")
    return fresh
