"""`boxrt serve`."""

import logging
from typing import Annotated

from typer import Context, Option

import boxrt
from boxrt.cli.flags import Adapter, Backend, Device, Dtype, Lora, LoraScale, Model
from boxrt.extras import import_extra
from boxrt.hub import DEFAULT_MODEL


def serve(
    context: Context,
    model: Model = DEFAULT_MODEL,
    adapter: Adapter = None,
    lora: Lora = None,
    lora_scale: LoraScale = None,
    host: Annotated[str, Option(help="Any address but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        Option(envvar="BOXRT_API_KEY", help="A client's token; repeatable. Each has its own jobs."),
    ] = None,
    name: Annotated[str | None, Option(help="What clients call the model.")] = None,
    warm: Annotated[
        list[str] | None,
        Option(help="A size to prepare, as WxH or WxHxFRAMES; repeatable. By default the model's."),
    ] = None,
    batch_size: Annotated[int | None, Option(help="The batch size.")] = None,
    max_jobs: Annotated[int | None, Option(help="Unfinished jobs; more get a 429.")] = None,
    max_upload_mib: Annotated[int | None, Option(help="The size of one request.")] = None,
    max_scene_mib: Annotated[int | None, Option(help="The size of one scene.")] = None,
    max_megapixels: Annotated[float | None, Option(help="Of all a video's frames.")] = None,
    max_frame_megapixels: Annotated[float | None, Option(help="Of one frame.")] = None,
    max_steps: Annotated[int | None, Option(help="The sampler's steps for one video.")] = None,
    keep_seconds: Annotated[float | None, Option(help="How long a result is kept.")] = None,
    drain_seconds: Annotated[
        float | None, Option(help="How long a shutdown waits for a result to be downloaded.")
    ] = None,
    stall_seconds: Annotated[
        float | None, Option(help="Jobs fail if the model takes no step for this long.")
    ] = None,
    upload_timeout_seconds: Annotated[
        float | None, Option(help="A request fails if its upload stalls for this long.")
    ] = None,
    replicas: Annotated[
        int | None, Option(help="Run this many copies of the model on Ray Serve.")
    ] = None,
    ingresses: Annotated[int | None, Option(help="With --replicas, the HTTP processes.")] = None,
    cpus_per_replica: Annotated[int | None, Option(help="With --replicas, CPUs for each.")] = None,
    backend: Backend = "auto",
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Serve the /v1/videos API and the box editor."""
    from boxrt.serve.lifecycle import serve_until_stopped
    from boxrt.validation import translate_validation_errors

    flags = {flag: value for flag, value in context.params.items() if value not in (None, ())}
    del flags["host"], flags["port"]
    if replicas is not None:
        cluster = import_extra("boxrt.serve.cluster", extra="ray", error=boxrt.BackendError)
        service_class, settings_class = cluster.Cluster, cluster.ClusterSettings
    elif ingresses is None and cpus_per_replica is None:
        local = import_extra("boxrt.serve.local", extra="serve", error=boxrt.BackendError)
        service_class, settings_class = local.Server, local.Settings
    else:
        raise boxrt.InputError("--ingresses and --cpus-per-replica apply to Ray; add --replicas")
    with translate_validation_errors():
        settings = settings_class(**flags)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("boxrt").setLevel(logging.INFO)
    serve_until_stopped(service_class(settings, host, port))
