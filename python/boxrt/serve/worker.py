"""Runs video requests on one runtime and encodes the results, without blocking the event loop."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import torch

from boxrt.errors import BoxrtError, GenerationError, InputError
from boxrt.media.encoders import check_frame_rate
from boxrt.options import StepCallback
from boxrt.request import Request, Video
from boxrt.runtime import Runtime
from boxrt.runtime.future import GenerationFuture
from boxrt.runtime.loading import load
from boxrt.scene import Scene
from boxrt.scene.document import MAX_TRACKS
from boxrt.serve.events import AcceptedEvent, CompletedEvent, JobEvent, ModelInfo, ProgressEvent
from boxrt.serve.schemas import OutputFormat, VideoRequest
from boxrt.serve.settings import Settings, Size
from boxrt.validation import prefix_errors

_READER_THREADS = 2  # the largest image takes about a gigabyte while it is read


class ModelWorker:
    def __init__(self, runtime: Runtime, settings: Settings) -> None:
        self._runtime, self._settings = runtime, settings
        self._readers = ThreadPoolExecutor(_READER_THREADS, "boxrt-reader")
        # Not the event loop's own threads, which it waits for when it closes.
        self._encoders = ThreadPoolExecutor(thread_name_prefix="boxrt-encoder")
        self._last_step = time.monotonic()
        self._health_error: str | None = None

    @classmethod
    def create(cls, settings: Settings) -> Self:
        runtime = load(
            settings.model,
            **settings.model_dump(
                include={"adapter", "lora", "lora_scale", "backend", "device", "dtype"}
            ),
        )
        for size in settings.warm or [Size(runtime.defaults.width, runtime.defaults.height)]:
            with prefix_errors("warm"):
                runtime.warm_up(**size._asdict(), batch_size=settings.batch_size)
        return cls(runtime, settings)

    async def get_model_info(self) -> ModelInfo:
        model, adapter = self._runtime.descriptor, self._runtime.descriptor.adapter
        return ModelInfo(
            id=self._settings.public_name,
            created=int(time.time()),
            defaults=model.defaults,
            size_step=model.geometry.size_multiple,
            adapter=adapter.kind if adapter else None,
            max_tracks=adapter.slots if adapter else MAX_TRACKS,
            uses_soft_boxes=adapter is not None and adapter.uses_soft_boxes,
        )

    async def check_health(self) -> None:
        if self._health_error:
            raise GenerationError(self._health_error)

    async def render(self, video_request: VideoRequest) -> AsyncGenerator[JobEvent]:
        loop = asyncio.get_running_loop()
        steps: asyncio.Queue[ProgressEvent | None] = asyncio.Queue()

        def publish(step: ProgressEvent | None) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(steps.put_nowait, step)

        def on_step(done: int, total: int) -> None:
            self._last_step, self._health_error = time.monotonic(), None
            publish(ProgressEvent(done / total))

        submission = self._readers.submit(self._submit, video_request, on_step)
        try:
            with self._handle_errors():
                future = await asyncio.wrap_future(submission)
                future.add_done_callback(lambda _: publish(None))
                prepared = future.request
                yield AcceptedEvent(
                    prepared.settings,
                    prepared.seed,
                    prepared.control,
                    prepared.inputs.boxes,
                    prepared.scene.crop,
                )
                while step := await self._wait_for_step(steps):
                    yield step
                video = future.result()
                content = await self._encode(video, video_request.output_format)
            yield CompletedEvent(content, video.seed, video.score.iou if video.score else None)
        finally:
            submission.add_done_callback(_cancel_generation)

    def _submit(self, video_request: VideoRequest, on_step: StepCallback) -> GenerationFuture:
        defaults = self._runtime.defaults
        options = video_request.options(defaults, self._settings)
        check_frame_rate(f".{video_request.output_format}", video_request.fps or defaults.fps)
        with prefix_errors("scene"):
            scene = None if video_request.scene is None else Scene.from_json(video_request.scene)
        options["on_step"] = on_step
        request = Request(video_request.prompt, scene, video_request.input_reference, **options)
        future = self._runtime.submit(request, batch_size=self._settings.batch_size)
        # Known only once the request is prepared, because drag skips steps and adds references.
        step_count = future.request.candidate_step_count * (options.get("best_of") or 1)
        if step_count > self._settings.max_steps:
            future.cancel()
            raise InputError(
                f"the job needs {step_count} steps, including best_of's candidates and drag's "
                f"references, and this server takes at most {self._settings.max_steps} steps for "
                "one job; lower best_of or num_inference_steps"
            )
        return future

    async def _encode(self, video: Video, output_format: OutputFormat) -> bytes:
        """The thread cannot be cancelled, so either it or this coroutine may finish last."""
        directory = TemporaryDirectory(prefix="boxrt-", ignore_cleanup_errors=True)

        def encode() -> bytes:
            with directory:
                return video.save(Path(directory.name, f"video.{output_format}")).read_bytes()

        with directory:
            return await asyncio.wrap_future(self._encoders.submit(encode))

    async def _wait_for_step(
        self, steps: asyncio.Queue[ProgressEvent | None]
    ) -> ProgressEvent | None:
        """A job may wait indefinitely, provided that other jobs are making progress."""
        timeout = self._settings.stall_seconds
        while True:
            with suppress(TimeoutError):
                return await asyncio.wait_for(steps.get(), timeout)
            if time.monotonic() - self._last_step >= timeout:
                self._health_error = f"the model has taken no step in {timeout:g} seconds"
                raise GenerationError(self._health_error)

    @contextmanager
    def _handle_errors(self) -> Iterator[None]:
        try:
            yield
        except BoxrtError as error:
            # Messages name the model as it was loaded, which may be by a path.
            loaded, public = repr(self._runtime.model), repr(self._settings.public_name)
            error.args = (str(error).replace(loaded, public),)
            raise
        except torch.AcceleratorError:
            self._health_error = (
                "the GPU reported an error"  # most leave the process unable to use it
            )
            raise


def _cancel_generation(submission: Future[GenerationFuture]) -> None:
    if not submission.cancelled() and submission.exception() is None:
        submission.result().cancel()
