"""Control method selection, and the methods that need no adapter."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from boxrt import InputError, Request, Scene, Soft, Track
from boxrt.control.phrase import find_phrases, remove_phrases
from boxrt.families.unet3d.boximator import ControlConfig
from boxrt.families.unet3d.lvd import LvdConfig
from boxrt.families.unet3d.preprocessor import create_descriptor
from boxrt.generation_config import GenerationConfig
from boxrt.hub.descriptor import LatentGeometry
from boxrt.perception.color_detector import find_color_box
from boxrt.runtime.prepared_request import prepare_request, resolve_request
from boxrt_kernels.regions import MAX_OBJECTS, Regions, compute_region_bias
from control import Row, compute_last_frame_iou, generate_videos, load_shapes
from fidelity import compute_psnr
from shape_scenes import ShapeObject, ShapeScene

PROMPT, IMAGE = "A red ball and a blue block", np.zeros((8, 8, 3), np.uint8)
KEYS = {0: (0.1, 0.1, 0.4, 0.4), -1: (0.5, 0.5, 0.9, 0.9)}
BALL, DOG, NO_PHRASE = Track(KEYS, phrase="a red ball"), Track(KEYS, phrase="a dog"), Track(KEYS)
SOFT_BALL = Track({0: KEYS[0], -1: Soft(*KEYS[-1])}, phrase="a red ball")
LATE_ENTRY = Track({3: KEYS[0]})
BOXIMATOR, LVD, PLAIN = (
    create_descriptor("m", GenerationConfig(), LatentGeometry(4, 8), x)
    for x in (ControlConfig(), LvdConfig(), None)
)
SHAPES = replace(
    BOXIMATOR, defaults=GenerationConfig(auto_control=["adapter+drag", "adapter", "drag"])
)


def select_control(model, tracks, image, control):
    request = Request(PROMPT, tracks, image, control=control)
    return "+".join(resolve_request(model, request).methods) or None


@pytest.fixture(scope="module")
def base():
    return load_shapes("cpu", with_module=False)


@pytest.mark.parametrize(
    ("model", "tracks", "image", "control", "expected"),
    [
        (BOXIMATOR, [NO_PHRASE, LATE_ENTRY], None, None, "adapter"),
        (BOXIMATOR, [BALL], IMAGE, "phrase", "phrase"),
        (BOXIMATOR, [BALL], IMAGE, "drag", "drag"),
        (LVD, [BALL, DOG], IMAGE, "auto", "adapter"),
        (LVD, [NO_PHRASE], IMAGE, None, "adapter"),
        (LVD, [BALL, NO_PHRASE], IMAGE, None, "drag"),
        (PLAIN, [BALL], IMAGE, None, "drag"),
        (PLAIN, [BALL], None, None, "phrase"),
        (PLAIN, [SOFT_BALL], IMAGE, None, "phrase"),
        (PLAIN, [SOFT_BALL, NO_PHRASE], IMAGE, None, "drag"),
        (PLAIN, [{-16: KEYS[0], -1: KEYS[-1]}], IMAGE, None, "drag"),
        (LVD, [BALL], IMAGE, "drag + phrase+adapter", "adapter+phrase+drag"),
        (LVD, [BALL], None, "adapter drag", "adapter+drag"),
        (SHAPES, [BALL, NO_PHRASE], IMAGE, None, "adapter+drag"),
        (SHAPES, [BALL] * 9, IMAGE, None, "drag"),
        (SHAPES, [BALL], None, None, "adapter+drag"),
        (SHAPES, [SOFT_BALL], IMAGE, None, "adapter"),
        (SHAPES, Scene([BALL], margin=0.2), IMAGE, None, "adapter"),
        (SHAPES, [{0: KEYS[0]}], IMAGE, None, "adapter"),
        (SHAPES, [{0: (0, 0.1, 0, 0.4), -1: KEYS[-1]}], IMAGE, None, "adapter"),
        (PLAIN, [BALL, DOG], IMAGE, None, "drag"),
        (PLAIN, [BALL] * (MAX_OBJECTS + 1), IMAGE, None, "drag"),
        (replace(PLAIN, max_phrase_objects=0), [BALL], IMAGE, None, "drag"),
        (PLAIN, None, IMAGE, None, None),
    ],
)
def test_first_supported_control_method_is_selected(model, tracks, image, control, expected):
    assert select_control(model, tracks, image, control) == expected


@pytest.mark.parametrize(
    ("model", "tracks", "image", "control", "message"),
    [
        (
            PLAIN,
            [NO_PHRASE],
            None,
            None,
            r"(?s)no control module.*there is no first frame.*tracks\[0\] has no phrase",
        ),
        (LVD, [BALL, LATE_ENTRY], IMAGE, None, r"tracks\[1\] has no box on frame 0"),
        (PLAIN, [BALL], IMAGE, "adapter", "control: .* no control module"),
        (PLAIN, None, None, "adapter", "control: .* no control module"),
        (BOXIMATOR, [DOG], IMAGE, "phrase", "control: .* 'a dog' does not occur in the prompt"),
        (BOXIMATOR, [Track(KEYS, phrase="bal")], None, "phrase", "does not occur"),
        (PLAIN, None, IMAGE, "drag", "control: 'drag' has no boxes to follow"),
        (BOXIMATOR, [NO_PHRASE], IMAGE, "adapter+phrase", "control: cannot use phrase"),
        (BOXIMATOR, [BALL], IMAGE, "auto+drag", "control: .* adapter, phrase, drag joined by"),
        (BOXIMATOR, [BALL], None, "drag", "control: .* no first frame"),
    ],
)
def test_unsupported_request_error_lists_the_reasons(model, tracks, image, control, message):
    with pytest.raises(InputError, match=message):
        select_control(model, tracks, image, control)


@pytest.mark.parametrize(
    ("prompt", "phrases", "expected"),
    [
        ("The  Dog\nruns, a dog.", ["the dog", " dog runs "], [["Dog"], ["Dog\nruns"]]),
        ("a dog and a hotdog and a dog", ["a dog"], [["dog", "dog"]]),
        ("a dog toy near a DOG", ["a dog", "a dog toy"], [["DOG"], ["dog toy"]]),
        ("a dog\u2019s toy, at rest", ["dog's toy."], [["dog\u2019s toy"]]),
        ("a dog toy", ["dog", "a dog toy"], [["dog"], ["dog toy"]]),
        ("a c++ book (old)", ["c++ book (old)", "a"], [["c++ book (old)"], ["a"]]),
        ("一只狗追一个球", ["狗"], [["狗"]]),
    ],
)
def test_phrase_matching_ignores_case_whitespace_and_articles(prompt, phrases, expected):
    matches = find_phrases(prompt, phrases)
    assert [[prompt[start:end] for start, end in spans] for spans in matches] == expected


@pytest.mark.parametrize(
    ("phrases", "expected"),
    [
        (["a dog", "a dog toy"], ["A dog chews ", " chews a dog toy"]),
        (["a dog", "a cat"], [None, None]),
    ],
)
def test_other_phrases_are_removed_from_a_reference_prompt(phrases, expected):
    assert [remove_phrases("A dog chews a dog toy", phrases, index) for index in (0, 1)] == expected


def test_combined_methods_keep_their_absolute_step_ranges(shapes):
    request = Request(PROMPT, [BALL], IMAGE, control="adapter+phrase+drag", phrase_share=0.8)
    inputs = prepare_request(shapes.preprocessor, request).inputs
    strengths = inputs.create_step_parameters(torch.zeros(25 - inputs.start_step)).strengths
    assert 0 < inputs.start_step < 20
    assert strengths["adapter"].all()
    assert strengths["phrase"].count_nonzero() == 20 - inputs.start_step


def test_regions_contain_phrase_tokens_and_boxes_without_margins(base):
    block = Track({1: (-0.4, 0.5, 0, 0.9), 3: Soft(0.2, 0.5, 0.6, 0.9)}, phrase="a blue block")
    prepared = prepare_request(base.preprocessor, Request(PROMPT, [BALL, block], num_frames=4))
    assert prepared.inputs.tensors["region_words"].nonzero().tolist() == [
        [0, 2],
        [0, 3],
        [1, 6],
        [1, 7],
    ]
    unconstrained, outside = (0, 0, 1, 1), (0, 0.5, 0, 0.9)
    expected = [unconstrained, outside, (0, 0.5, 0.3, 0.9), (0.2, 0.5, 0.6, 0.9)]
    np.testing.assert_allclose(prepared.inputs.tensors["region_boxes"][:, 1], expected)
    assert prepared.inputs.boxes.active[:, 1].tolist() == [False, False, True, True]


def test_region_bias_matches_the_published_formula():
    boxes, token_mask = torch.zeros(1, 1, MAX_OBJECTS, 4), torch.zeros(1, MAX_OBJECTS, 4)
    boxes[0, 0, :3] = torch.tensor([(0.5, 0, 1, 0.5), (0, 0, 1, 1), (0.3, 0.6, 0.35, 0.7)])
    token_mask[0, 0, 1] = token_mask[0, 1, 2] = token_mask[0, 2, 3] = 1
    bias = compute_region_bias(Regions(boxes, token_mask), torch.tensor(10.0), 2, 2, keys=5)[0, 0]
    bias[bias < -60] = -torch.inf
    masked, expected = -torch.inf, torch.zeros(4, 5)
    expected[:, 1] = torch.tensor([masked, 10 * (1 - 0.25), masked, masked])
    expected[:, 3] = torch.tensor([masked, masked, 10 * (1 - 0.005), masked])  # within one cell
    torch.testing.assert_close(bias, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("x0", "cause"), [(0, "is cropped away"), (-0.2, "has no area")])
def test_drag_rejects_an_object_outside_the_first_frame(base, x0, cause):
    wide, track = np.zeros((8, 32, 3), np.uint8), {0: (x0, 0, x0 + 0.2, 1), -1: (0.4, 0, 0.6, 1)}
    with pytest.raises(InputError, match=rf"tracks\[0\].* box on frame 0 {cause}"):
        base.generate(PROMPT, [track], wide)


def test_drag_needs_at_least_two_steps(base):
    with pytest.raises(InputError, match="take at least 2"):
        base.generate(PROMPT, [NO_PHRASE], IMAGE, num_inference_steps=1)


@pytest.mark.parametrize("seed", [1, 7])
def test_object_dragged_out_of_the_frame_does_not_reappear(base, seed):
    scene = ShapeObject("ball", "red", "white", np.array([0.05, 0.6, 0.35, 0.9]), None)
    track = {0: scene.start, 8: (1.1, 0.6, 1.4, 0.9), -1: (1.1, 0.6, 1.4, 0.9)}
    video = base.generate(scene.prompt, [track], scene.render_first_frame(), seed=seed)
    red = [find_color_box("red", frame) for frame in video.frames[[0, 3, 9, 12, 15]]]
    assert np.isfinite(red).all(1).tolist() == [True, True, False, False, False]


def test_drag_reports_only_the_executed_steps(base):
    steps = []
    options = {"num_frames": 2, "num_inference_steps": 10, "on_step": lambda *x: steps.append(x)}
    assert base.generate(PROMPT, [NO_PHRASE], IMAGE, **options).control == "drag"
    assert steps == [(completed, 3) for completed in range(1, 4)]


@pytest.mark.parametrize("runtime", ["base", "shapes"])
def test_batch_of_mixed_control_methods_matches_single_requests(runtime, request):
    runtime, image = request.getfixturevalue(runtime), np.full((8, 8, 3), 230, np.uint8)
    options = {"num_frames": 3, "num_inference_steps": 4, "seed": 1}
    requests = [
        Request(PROMPT, [BALL], control="phrase", **options),
        Request(PROMPT, [BALL], image, control="drag", **options),
        Request(PROMPT, **options),
        Request("a red ball", [BALL, BALL], image, control="phrase", **options),
        Request(PROMPT, [BALL], control="phrase", phrase_share=0, **options),
        Request(PROMPT, [BALL, NO_PHRASE], IMAGE, control="drag", **options),
        Request(PROMPT, [BALL], control="phrase+drag", **options),
        Request("a red ball", [BALL], control="phrase+drag", **options),
    ]
    videos = runtime.generate_batch(requests)
    for video, single_request in zip(videos, requests, strict=True):
        assert video.control == single_request.options.get("control")
        assert compute_psnr(video.frames, runtime.generate_batch([single_request])[0].frames) > 55
    assert len({video.frames.tobytes() for video in videos}) == len(videos)


@pytest.mark.parametrize(
    ("method", "first_frame", "frame_count"), [("phrase", False, 16), ("drag", True, 4)]
)
def test_control_method_doubles_the_uncontrolled_iou(base, method, first_frame, frame_count):
    rng = np.random.default_rng(2027)
    scenes = [ShapeScene.create_random(rng, 1) for _ in range(6)]

    def compute_mean_iou(row):
        pairs = zip(
            scenes,
            generate_videos(base, row, scenes, num_inference_steps=8, num_frames=frame_count),
            strict=True,
        )
        return np.mean([compute_last_frame_iou(row, *pair) for pair in pairs])

    controlled, unconstrained = (compute_mean_iou(Row(x, first_frame)) for x in (method, None))
    assert controlled > max(2 * unconstrained, 0.3)
