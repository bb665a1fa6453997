"""The static buffers of a CUDA graph. Without a GPU, a fake graph replays the operators."""

from functools import partial

import pytest
import torch

from boxrt.backends.cuda_graphs import MAX_GRAPHS, CudaCapture, GraphedStep
from boxrt.families.unet3d.boximator import ControlConfig
from boxrt.families.unet3d.engine.backend import EngineBackend
from boxrt.families.unet3d.factory import create_triton_backend
from boxrt_kernels.op import run_torch_op
from support.compare import relative_error
from support.fake_cuda_graph import FakeCudaGraph
from support.operands import GPUS
from support.unets import FOUR_LEVELS, STEP_PARAMETERS, TWO_LEVELS, StepCase

pytestmark = pytest.mark.filterwarnings("error::boxrt_kernels.tuning.KernelWarning")


def capture_on_cpu(function):
    """Like a CUDA graph, replay reads the captured tensors and writes one output buffer."""
    with FakeCudaGraph() as graph:
        output = function()

    def replay():
        graph.replay()
        return output

    return replay


def count_captures(capture):
    def counting_capture(function):
        counting_capture.call_count += 1
        return capture(function)

    counting_capture.call_count = 0
    return counting_capture


@pytest.fixture
def step():
    return StepCase.create_random(TWO_LEVELS, (2, 4, 4))


@pytest.fixture
def capture():
    return count_captures(capture_on_cpu)


@pytest.fixture
def backend(step, capture):
    engine = step.lower_unet()
    eager = partial(engine.step, run_torch_op)
    return EngineBackend("test", engine, GraphedStep(eager, eager, capture))


def test_new_input_values_reuse_the_captured_graph(step, backend, capture):
    requests = [(step.with_inputs((2, 4, 4)), index) for index in (0, 1, 0)]
    results = [request.run_backend(backend, index) for request, index in requests]
    for (request, index), result in zip(requests, results, strict=True):
        assert relative_error(result, request.run_reference(index)) < 1e-4
    assert capture.call_count == 1


def test_boost_reuses_the_graph_and_disabled_box_layers_capture_a_second(step, backend, capture):
    for request in (step.with_regions(), step.with_regions()):
        denoise = backend.prepare(request.conditioning, STEP_PARAMETERS)
        for index in range(3):
            actual = denoise(request.latents, index)
            assert relative_error(actual, request.run_reference(index)) < 1e-4
    assert capture.call_count == 2


def test_interleaved_requests_do_not_interfere(step, backend):
    other = step.with_inputs((2, 4, 4))
    first, second = (backend.prepare(case.conditioning, STEP_PARAMETERS) for case in (step, other))
    before = first(step.latents, 0)
    assert not torch.equal(second(step.latents, 0), before)
    assert torch.equal(first(step.latents, 0), before)


def test_least_recently_used_graph_is_evicted(step, backend, capture):
    def run_and_count_captures(frames):
        step.with_inputs((frames, 2, 2)).run_backend(backend)
        return capture.call_count

    for frames in range(1, MAX_GRAPHS + 1):
        run_and_count_captures(frames)
    assert run_and_count_captures(1) == MAX_GRAPHS
    assert run_and_count_captures(MAX_GRAPHS + 1) == MAX_GRAPHS + 1
    assert run_and_count_captures(1) == MAX_GRAPHS + 1
    assert run_and_count_captures(2) == MAX_GRAPHS + 2


@pytest.mark.parametrize(
    ("read_scale", "expected"),
    [(lambda scale: scale, 15), (float, 6)],
    ids=["tensor_is_read_again", "python_float_is_stale"],
)
def test_fake_graph_replays_operators_and_not_python(capture, read_scale, expected):
    latents, scale = torch.tensor(1.0), torch.tensor(2.0)
    replay = capture(lambda: latents * read_scale(scale))
    latents.fill_(3)
    scale.fill_(5)
    assert replay() == expected


@pytest.mark.gpu
@pytest.mark.xdist_group("gpu_memory")
@pytest.mark.parametrize(
    ("config", "size"),
    [(FOUR_LEVELS, (17, 27, 48)), ({}, (16, 32, 32)), ({}, (24, 40, 72))],
    ids=["ragged", "modelscope", "zeroscope"],
)
def test_triton_backend_is_accurate_and_deterministic(
    config, size, disable_tf32, require_gpu_memory
):
    require_gpu_memory(2 if config else 30)
    control = ControlConfig()
    with torch.device("cuda"):
        step = StepCase.create_random(config, size, control=control, token_count=77)
        other = step.with_inputs(size, control=control, token_count=77)
    expected, half = step.run_reference(), step.to("cuda", torch.float16)
    capture = count_captures(CudaCapture())
    backend = create_triton_backend(half.lower_unet(), GPUS[0], capture)

    first = half.run_backend(backend)
    assert relative_error(first, expected) <= 2 * relative_error(half.run_reference(), expected)
    assert not torch.equal(other.to("cuda", torch.float16).run_backend(backend), first)
    assert all(torch.equal(half.run_backend(backend), first) for _ in range(100))
    assert capture.call_count == 1

    # Graphs share a memory pool, so interleaved replays must not change each other's results.
    with torch.device("cuda"):
        phrase_step = step.with_regions()
    expected, half_phrase_step = phrase_step.run_reference(2), phrase_step.to("cuda", torch.float16)
    second = half_phrase_step.run_backend(backend, 2)
    eager_error = relative_error(half_phrase_step.run_reference(2), expected)
    assert relative_error(second, expected) <= 2 * eager_error
    assert torch.equal(half.run_backend(backend), first)
    assert torch.equal(half_phrase_step.run_backend(backend, 2), second)
