"""The backend's buffers and calls, against mocks of TensorRT's classes that run ONNX Runtime."""

import functools
import json
import sys
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import onnxruntime
import pytest
import tensorrt_rtx
import torch

import boxrt
from boxrt import BackendError
from boxrt.backends.runtime_config import get_device_target
from boxrt.bundle import tensorrt
from boxrt.bundle.directory import Bundle
from fidelity import compute_psnr
from support.bundles import edit_manifest

pytestmark = pytest.mark.xdist_group("onnx")

STREAM, SIDE_STREAM = 77, 78


def create_mock(spec):
    return create_autospec(spec, spec_set=True, instance=True)


class FakeTensorRT:
    """Runs the ONNX bundle's files in place of engines."""

    def __init__(self, directory, get_session):
        self.directory, self.contexts, self.caches, self.corrupt_file = directory, [], [], None
        self.get_session, self.uncapturable_file = get_session, None

    def create_module(self):
        names = "ILogger", "ExecutionContextAllocationStrategy", "__version__"
        return SimpleNamespace(
            Runtime=self.create_runtime, **{n: getattr(tensorrt_rtx, n) for n in names}
        )

    def create_runtime(self, logger):
        self.logger, runtime = logger, create_mock(tensorrt_rtx.Runtime)
        runtime.deserialize_cuda_engine.side_effect = self.create_engine
        return runtime

    def create_engine(self, plan):
        graphs = Bundle.read(self.directory).manifest.graphs.values()
        (entry,) = (g for g in graphs if (self.directory / g.file).read_bytes() == plan[:])
        if entry.file == self.corrupt_file:
            self.logger.log(tensorrt_rtx.ILogger.WARNING, "a warning")
            self.logger.log(tensorrt_rtx.ILogger.ERROR, "the first cause")
            self.logger.log(tensorrt_rtx.ILogger.ERROR, "its consequence")
            return None
        engine, config = (
            create_mock(tensorrt_rtx.ICudaEngine),
            create_mock(tensorrt_rtx.IRuntimeConfig),
        )
        engine.device_memory_size_v2 = len(plan)
        engine.create_runtime_config.return_value = config
        engine.create_execution_context.return_value = self.create_context(entry)
        self.caches.append(cache := create_mock(tensorrt_rtx.IRuntimeCache))
        cache.serialize.return_value = entry.file.encode()
        config.create_runtime_cache.return_value = cache
        return engine

    def create_context(self, entry):
        session = self.get_session(entry.file)
        binding, context = session.io_binding(), create_mock(tensorrt_rtx.IExecutionContext)

        def set_tensor_address(name, address):
            bind = binding.bind_input if name in entry.inputs else binding.bind_output
            spec = entry.tensors[name]
            bind(name, "cpu", 0, np.dtype(spec.dtype), spec.shape, address)
            return True

        def execute(stream):
            session.run_with_iobinding(binding)
            return stream == STREAM

        context.set_tensor_address.side_effect = set_tensor_address
        context.execute_async_v3.side_effect = execute
        context.is_stream_capturable.side_effect = lambda stream: (
            stream == SIDE_STREAM and entry.file != self.uncapturable_file
        )
        self.contexts.append(context)
        return context


@pytest.fixture(scope="module")
def get_session(onnx_bundle):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return functools.cache(lambda name: onnxruntime.InferenceSession(onnx_bundle / name, options))


@pytest.fixture(params=["tensorrt", "tensorrt_rtx"])
def library(request, bundle_copy, get_session, monkeypatch):
    libraries = json.loads((bundle_copy / "manifest.json").read_text())["libraries"]
    targets = [get_device_target(torch.device("cpu"))]
    edit_manifest(
        bundle_copy,
        format="tensorrt",
        targets=targets,
        libraries=libraries | {request.param: "1.0"},
    )
    fake = FakeTensorRT(bundle_copy, get_session)
    fake.is_rtx, fake.captures = request.param == "tensorrt_rtx", []

    def capture(function):
        fake.captures.append(function)
        return function

    monkeypatch.setitem(sys.modules, request.param, fake.create_module())
    monkeypatch.setattr(tensorrt, "CudaCapture", lambda: capture)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=STREAM))
    monkeypatch.setattr(torch.cuda, "Stream", lambda: SimpleNamespace(cuda_stream=SIDE_STREAM))
    return fake


def test_engines_share_buffers_and_are_captured_once(library, shapes, scene):
    runtime = boxrt.load(library.directory)
    arguments, options = (scene.prompt, scene.boxes, scene.render_first_frame()), {"seed": 3}
    for steps in (1, 2):
        options["num_inference_steps"] = steps
        video, expected = (model.generate(*arguments, **options) for model in (runtime, shapes))
        assert compute_psnr(video.frames, expected.frames) > 40
    assert runtime.backend == "tensorrt"
    assert len(library.captures) == 4
    (scratch_buffer,) = {context.set_device_memory.call_args.args for context in library.contexts}
    assert scratch_buffer[1] == (library.directory / "step.onnx").stat().st_size


@pytest.mark.parametrize("library", ["tensorrt_rtx"], indirect=True)
def test_uncapturable_rtx_engine_runs_without_a_cuda_graph(library):
    library.uncapturable_file = "step.onnx"
    with pytest.warns(UserWarning, match=r"cannot capture step\.onnx in a CUDA graph"):
        boxrt.load(library.directory)  # which runs every engine on the sample
    assert len(library.captures) == 3


@pytest.mark.parametrize("library", ["tensorrt"], indirect=True)
def test_full_tensorrt_does_not_call_the_rtx_only_capture_query(library):
    boxrt.load(library.directory)
    assert [context.is_stream_capturable.call_count for context in library.contexts] == [0] * 4


def test_only_rtx_caches_kernels_between_loads(library):
    boxrt.load(library.directory)
    boxrt.load(library.directory)
    restored = [call.args for cache in library.caches for call in cache.deserialize.call_args_list]
    names = "condition", "step", "encode", "decode"
    assert restored == [(f"{name}.onnx".encode(),) for name in names if library.is_rtx]


def test_engine_load_failure_reports_the_first_error(library):
    library.corrupt_file = "step.onnx"
    expected = r"step\.onnx, which version 1\.0 built: the first cause; rebuild .* `boxrt export"
    with pytest.raises(BackendError, match=expected):
        boxrt.load(library.directory)
