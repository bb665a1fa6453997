"""The wait of a blocking call, which runs callbacks and the progress bar on the caller's thread.

A slow callback therefore delays no other caller, and a callback can itself generate.
"""

from collections.abc import Callable, Mapping, Sequence
from queue import SimpleQueue

from boxrt.options import Options
from boxrt.progress import ProgressBar
from boxrt.request import Video
from boxrt.runtime.future import GenerationFuture, create_cancelled_error
from boxrt.runtime.prepared_request import PreparedRequest


def wait_for_videos(
    enqueue: Callable[[Sequence[GenerationFuture]], None],
    requests: Sequence[PreparedRequest],
    options: Sequence[Options],
    batch_size: int,
) -> list[Video]:
    """Wait for every request, then raise the first one's error, if any. An interrupt cancels all.

    Whatever is raised has the attribute `videos`, with each request's video or None.
    """
    # A request's index, and its number of completed steps or None when it is done.
    events: SimpleQueue[tuple[int, int | None]] = SimpleQueue()
    total_steps = sum(request.step_count for request in requests)
    bar = ProgressBar(total=total_steps, unit="step", leave=False, disable=None)

    def create_future(index: int) -> GenerationFuture:
        needs_progress = options[index].get("on_step") or not bar.disable
        on_step = (lambda step, _: events.put((index, step))) if needs_progress else None
        future = GenerationFuture(
            requests[index], batch_size, on_step, options[index].get("cancel")
        )
        future.add_done_callback(lambda _: events.put((index, None)))
        return future

    futures = [create_future(index) for index in range(len(requests))]
    videos: dict[int, Video] = {}
    errors: dict[int, Exception] = {}
    try:
        enqueue(futures)
        while len(videos) + len(errors) < len(futures):
            index, completed_steps = events.get()
            if index in errors:
                continue
            try:
                if completed_steps is None:
                    videos[index] = futures[index].result()
                else:
                    bar.update()
                    _run_callback(options[index], completed_steps, requests[index])
            except Exception as error:
                errors[index] = error
                futures[index].cancel()
        if errors:
            raise _summarize_errors(errors, len(futures))
    except BaseException as error:
        # Through `vars`, because a callback's exception may be of a frozen class.
        vars(error)["videos"] = [
            None if index in errors else future.get_video() for index, future in enumerate(futures)
        ]
        raise
    finally:
        bar.close()
        for future in futures:
            future.cancel()
    return [videos[index] for index in range(len(futures))]


def _run_callback(options: Options, completed_steps: int, request: PreparedRequest) -> None:
    if on_step := options.get("on_step"):
        on_step(completed_steps, request.step_count)
    # The worker does not wait for the callback, so it may already have finished the request.
    if (cancel := options.get("cancel")) and cancel.is_set():
        raise create_cancelled_error(completed_steps, request)


def _summarize_errors(errors: Mapping[int, Exception], request_count: int) -> Exception:
    """Return the first request's error, with a note for each failed request of several."""
    first_error = errors[min(errors)]
    if request_count > 1:
        notes = vars(first_error).setdefault("__notes__", [])
        notes += [f"requests[{index}] raised {errors[index]!r}" for index in sorted(errors)]
        notes.append("This exception's `videos` has each request's video, or None if it failed.")
    return first_error
