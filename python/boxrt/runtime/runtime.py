"""A loaded model that turns requests into videos."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import count
from threading import Lock
from typing import Unpack

import torch

from boxrt.backends.host_state import use_default_settings
from boxrt.backends.runtime_config import RuntimeConfig
from boxrt.errors import (
    BackendError,
    Cancelled,
    GenerationError,
    InputError,
    translate_allocation_errors,
)
from boxrt.families.base import Preprocessor
from boxrt.generation_config import GenerationConfig
from boxrt.hub.weights_spec import WeightsSpec
from boxrt.media import ImageSource
from boxrt.options import DEFAULT_BATCH_SIZE, SIZE_OPTIONS, Options
from boxrt.request import Request, Video
from boxrt.request.settings import warn_about_untrained_size
from boxrt.runtime.batch import decode_video, denoise_batch, generate_best_video
from boxrt.runtime.batcher import Batcher
from boxrt.runtime.blocking import wait_for_videos
from boxrt.runtime.dummy_inputs import create_dummy_request, list_step_variants
from boxrt.runtime.future import GenerationFuture, clear_traceback_frames
from boxrt.runtime.prepared_request import PreparedRequest, prepare_request
from boxrt.runtime.process_local import ProcessLocal
from boxrt.sampling.runner import ModelRunner
from boxrt.scene import Boxes
from boxrt.validation import prefix_errors
from boxrt_kernels.tuning import KernelError

_WARM_UP_STEPS = 2  # one inside an adapter's step range and one outside it


class Runtime:
    """Created by `boxrt.load`. It is thread-safe, and batches compatible requests.

    Attributes:
        model: The model's name.
        backend: The resolved backend, never "auto".
        device: The device that the model runs on.
        dtype: The dtype of its weights and activations.
        defaults: The values of the options that a request omits.
        descriptor: The model's latent geometry, control methods and limits.
        weights: The `model`, `adapter`, `lora` and `lora_scale` that `load` was given.
    """

    def __init__(
        self,
        preprocessor: Preprocessor,
        runner: ModelRunner,
        runtime_config: RuntimeConfig,
        weights: WeightsSpec | None = None,
    ) -> None:
        self.weights = weights
        self.preprocessor, self.descriptor = preprocessor, preprocessor.descriptor
        self.model, self.defaults = self.descriptor.name, self.descriptor.defaults
        self.backend, self.device, self.dtype = (
            runner.name,
            runtime_config.device,
            runtime_config.dtype,
        )
        self._runner, self._runtime_config = runner, runtime_config
        self._preprocessor_lock = ProcessLocal(Lock)  # tokenizers store their padding as state
        self._batchers = batchers = ProcessLocal(Batcher)
        weakref.finalize(self, lambda: batchers.get().close())

    def __repr__(self) -> str:
        return f"Runtime({self.model!r}, {self.backend} backend, {self.dtype} on {self.device})"

    def generate(
        self,
        prompt: str,
        boxes: Boxes | None = None,
        first_frame: ImageSource | None = None,
        **options: Unpack[Options],
    ) -> Video:
        """Generate one video. `boxrt.generate` describes the arguments."""
        return self.generate_batch([Request(prompt, boxes, first_frame, **options)])[0]

    def generate_batch(
        self, requests: Iterable[Request], *, batch_size: int = DEFAULT_BATCH_SIZE
    ) -> list[Video]:
        """Generate a video for each request, in order. All are validated before any starts.

        Requests with the same size, schedule and control method run in batches of `batch_size`.
        A request that fails does not stop the others. When all are done, the first one's error is
        raised, and its attribute `videos` has each request's video, or None if it failed.
        """
        batch_size = self._resolve_batch_size(batch_size)
        if isinstance(requests, Request):
            raise InputError("requests: got one Request; put it in a list")
        if self._batcher.is_worker_thread:
            raise InputError("a callback of `submit` cannot wait for its own runtime; use `submit`")
        requests, prepared = list(requests), []
        for index, request in enumerate(requests):
            with prefix_errors(f"requests[{index}]") if len(requests) > 1 else nullcontext():
                prepared.append(self._prepare(request, batch_size))
        enqueue = partial(self._batcher.add, run=self._run_batch)
        return wait_for_videos(enqueue, prepared, [x.options for x in requests], batch_size)

    def submit(self, request: Request, *, batch_size: int = DEFAULT_BATCH_SIZE) -> GenerationFuture:
        """Validate and queue a request. Return a `concurrent.futures.Future` of its video.

        The future can be cancelled until it is done. The request's `on_step` is called on the
        runtime's worker thread, so it should return quickly.
        """
        batch_size = self._resolve_batch_size(batch_size)
        prepared = self._prepare(request, batch_size)
        on_step, cancel = request.options.get("on_step"), request.options.get("cancel")
        future = GenerationFuture(prepared, batch_size, on_step, cancel)
        self._batcher.add([future], self._run_batch)
        return future

    def validate_request(self, request: Request) -> None:
        """Raise the `InputError` that generating `request` would raise, without running it."""
        self._prepare(request)

    def warm_up(
        self,
        *,
        width: int | None = None,
        height: int | None = None,
        num_frames: int | None = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
    ) -> None:
        """Compile the kernels and capture the CUDA graphs for one video size in advance."""
        options: Options = {"width": width, "height": height, "num_frames": num_frames}
        options["num_inference_steps"] = _WARM_UP_STEPS
        batch_size = self._resolve_batch_size(batch_size)
        methods = list_step_variants(self.descriptor)
        if self.backend != "triton":  # the others have no graph per method and batch size
            batch_size, methods = 1, methods[:1]
        for method in reversed(methods):  # so that the most likely graphs are evicted last
            request = create_dummy_request(self.descriptor, method, **options)
            for size in range(batch_size, 0, -1):
                self.generate_batch([request] * size, batch_size=size)

    @property
    def _batcher(self) -> Batcher:
        return self._batchers.get()

    def _resolve_batch_size(self, batch_size: int) -> int:
        if not isinstance(batch_size, int) or batch_size < 1:
            raise InputError(f"batch_size: got {batch_size!r}; it must be a positive integer")
        return min(batch_size, self.descriptor.fixed_batch_size or batch_size)

    def _prepare(self, request: Request, batch_size: int = 1) -> PreparedRequest:
        if not isinstance(request, Request):
            raise InputError(f"got a {type(request).__name__}; pass a boxrt.Request")
        options = {name: request.options.get(name) for name in SIZE_OPTIONS}
        size = self.defaults.model_copy(update={name: x for name, x in options.items() if x})
        with (
            self._preprocessor_lock.get(),
            use_default_settings(),
            translate_errors(self._runtime_config, _describe_batch(size, 1)),
        ):
            return prepare_request(self.preprocessor, request, batch_size)

    def _run_batch(
        self, futures: Sequence[GenerationFuture], between_steps: Callable[[], None]
    ) -> None:
        """A cancelled request keeps its row, because another batch size needs another graph."""
        step_numbers = count(1)

        def after_step() -> None:
            completed_steps = next(step_numbers)
            # Otherwise the host would enqueue every step long before the GPU ran the first few.
            if self.device.type == "cuda" and any(future.is_observed for future in futures):
                torch.cuda.current_stream(self.device).synchronize()
            for future in futures:
                future.report_progress(completed_steps)
            between_steps()
            if not [future for future in futures if future.poll_active()]:
                raise Cancelled("every request in the batch was cancelled")

        if torch.get_num_threads() != futures[0].cpu_threads:
            torch.set_num_threads(futures[0].cpu_threads)
        batch, config = [future.request for future in futures], self._runtime_config
        warn_about_untrained_size(self.descriptor, batch[0].settings)
        subject = _describe_batch(batch[0].settings, len(batch))
        with torch.inference_mode(), config.device_context(), translate_errors(config, subject):
            if batch[0].candidate_batches:
                (future,) = futures
                future.complete(
                    generate_best_video(self._runner, batch[0], self.device, after_step)
                )
                return
            batch_latents = denoise_batch(self._runner, batch, self.device, after_step)
            for future, latents in zip(futures, batch_latents, strict=True):
                try:
                    if future.poll_active():
                        with translate_errors(config, subject):
                            future.complete(decode_video(self._runner, future.request, latents))
                except GenerationError as error:
                    future.complete(clear_traceback_frames(error))


def _describe_batch(settings: GenerationConfig, batch_size: int) -> str:
    size = f"{settings.num_frames} frames of {settings.width}x{settings.height}"
    return size if batch_size == 1 else f"a batch of {batch_size} videos with {size}"


@contextmanager
def translate_errors(runtime_config: RuntimeConfig, subject: str = "the video") -> Iterator[None]:
    """Convert the failures that a valid request can cause into errors with a suggested fix."""
    try:
        with translate_allocation_errors(
            GenerationError, f"generating {subject}", "lower the size, frames or batch_size"
        ):
            yield
    except FloatingPointError as error:
        raise GenerationError(
            f"the model overflowed in {runtime_config.dtype} or has corrupt weights ({error}); "
            "try a lower guidance_scale, or the dtype float32"
        ) from error
    except KernelError as error:
        raise BackendError(f"a kernel failed its check: {error}; use backend 'torch'") from error
