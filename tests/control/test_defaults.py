"""What `auto` achieves on `shapes`, and the options that constrain its frames."""

import numpy as np
import pytest

from boxrt import InputError, Request, score_video
from boxrt.families.unet3d.checkpoint import Checkpoint
from boxrt.hub.registry import BUNDLED
from boxrt.perception.boxes import compute_area
from boxrt.perception.color_detector import find_color_box
from boxrt.runtime.prepared_request import prepare_request
from fidelity import compute_psnr
from shape_scenes import ShapeObject, ShapeScene

LEFT, RIGHT = np.array([0.05, 0.3, 0.35, 0.6]), np.array([0.65, 0.3, 0.95, 0.6])
BALL = ShapeObject("ball", "red", "white", LEFT, RIGHT)
CROSSING = ShapeScene((BALL, ShapeObject("block", "blue", "white", RIGHT, LEFT)))
OPTIONS = {"num_frames": 6, "num_inference_steps": 8}


@pytest.mark.parametrize("has_first_frame", [True, False])
def test_crossing_objects_keep_their_identities(shapes, has_first_frame):
    image = CROSSING.render_first_frame() if has_first_frame else None
    videos = shapes.generate_batch(
        Request(CROSSING.prompt, CROSSING.boxes, image, seed=seed, **OPTIONS) for seed in range(2)
    )
    assert all(CROSSING.compute_last_frame_iou(video) > 0.7 for video in videos)


@pytest.mark.parametrize("has_first_frame", [True, False])
def test_object_keeps_its_size_between_equal_keys(shapes, has_first_frame):
    image = BALL.render_first_frame() if has_first_frame else None
    video = shapes.generate(BALL.prompt, BALL.boxes, image, seed=0, **OPTIONS)
    areas = compute_area([find_color_box("red", frame) for frame in video.frames])
    assert np.all((areas > 0.8 * areas[0]) & (areas < 1.25 * areas[0]))


def test_progress_includes_the_references(shapes):
    steps = []
    options = {"num_frames": 2, "num_inference_steps": 3, "on_step": lambda *x: steps.append(x)}
    shapes.generate(CROSSING.prompt, CROSSING.boxes, **options)
    assert steps == [(completed, 3 + 3 + 1) for completed in range(1, 8)]


@pytest.mark.parametrize(("has_first_frame", "control"), [(True, "auto"), (False, "adapter")])
def test_static_background_repeats_frame_zero(shapes, has_first_frame, control):
    image = BALL.render_first_frame() if has_first_frame else None
    video = shapes.generate(
        BALL.prompt, BALL.boxes, image, background="static", control=control, seed=0, **OPTIONS
    )
    assert (video.frames[:, 48:] == video.frames[0, 48:]).all()
    assert BALL.compute_last_frame_iou(video) > 0.7


@pytest.mark.parametrize(
    ("boxes", "message"), [(None, "pass boxes"), ([{0: LEFT}], "no box on frame 1")]
)
def test_static_background_needs_every_region(shapes, boxes, message):
    with pytest.raises(InputError, match=f"background: .*{message}"):
        shapes.generate(BALL.prompt, boxes, background="static")


def test_first_frame_as_last_frame_makes_a_loop(shapes):
    image, track = BALL.render_first_frame(), {0: LEFT, 3: RIGHT, -1: LEFT}
    video = shapes.generate(BALL.prompt, [track], image, last_frame=image, seed=0, **OPTIONS)
    assert compute_psnr(video.frames[-1], video.frames[0]) > 35
    assert find_color_box("red", video.frames[3]) == pytest.approx(RIGHT, abs=0.05)


def test_last_frame_alone_provides_the_dragged_object(shapes):
    image = ShapeObject("block", "green", "white", RIGHT, None).render_first_frame()
    video = shapes.generate("a block", BALL.boxes, last_frame=image, seed=0, **OPTIONS)
    assert compute_psnr(video.frames[-1], np.asarray(image)) > 25
    assert find_color_box("green", video.frames[0]) == pytest.approx(LEFT, abs=0.05)


def test_single_frame_cannot_be_both_images(shapes):
    image = BALL.render_first_frame()
    with pytest.raises(InputError, match="last_frame: num_frames is 1"):
        shapes.generate(BALL.prompt, None, image, last_frame=image, num_frames=1)


def test_best_of_returns_the_highest_scoring_candidate(shapes):
    options = {"num_frames": 2, "num_inference_steps": 2, "control": "adapter"}
    steps = []
    request = Request(
        BALL.prompt, BALL.boxes, seed=1, best_of=3, on_step=lambda *x: steps.append(x), **options
    )
    (best,) = shapes.generate_batch([request], batch_size=2)
    (candidates,) = prepare_request(shapes.preprocessor, request, 3).candidate_batches
    videos = shapes.generate_batch(
        Request(BALL.prompt, BALL.boxes, seed=each.seed, **options) for each in candidates
    )
    scores = [score_video(video).mean_iou for video in videos]
    assert len(set(scores)) == 3
    assert best.seed == videos[np.argmax(scores)].seed
    assert best.score.mean_iou == pytest.approx(max(scores), abs=0.01)
    assert steps == [(completed, 4) for completed in range(1, 5)]


@pytest.mark.parametrize(
    ("boxes", "latents", "message"),
    [(None, None, "pass boxes"), (BALL.boxes, np.zeros((1, 8, 2, 8, 8)), "with latents")],
)
def test_best_of_needs_boxes_and_seeds(shapes, boxes, latents, message):
    with pytest.raises(InputError, match=f"best_of.*{message}"):
        shapes.generate(BALL.prompt, boxes, latents=latents, best_of=2)


def test_another_control_module_runs_alone_by_default():
    own, other = (Checkpoint.find("shapes", x)._read_defaults() for x in (None, BUNDLED["shapes"]))
    assert (own.auto_control[0], other.auto_control[0]) == ("adapter+drag", "adapter")
