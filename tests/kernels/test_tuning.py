"""First-use checks, the search and its cache, on an op whose variants have known bugs."""

import itertools
import json
from collections import Counter

import pytest
import torch

from boxrt_kernels import ops
from boxrt_kernels.gpu_info import GpuInfo
from boxrt_kernels.launch import compile_only
from boxrt_kernels.moments import RowMoments, attach_moments
from boxrt_kernels.op import LIBRARY, Op
from boxrt_kernels.tuning import KernelError, KernelRunner, KernelWarning, TileCache, Tuner
from boxrt_kernels.tuning import cache as cache_module
from support import operands as make
from support.operands import DEVICE, GPUS, moved

triton = pytest.importorskip("triton")

GPU = GPUS[0]


class Doubler:
    """An op that doubles its input. Its variants are names, and it records those that run."""

    def __init__(self, *variants):
        self.launched, self.torch_call_count = [], 0
        self.op = Op("double", self._run_torch, self._launch, lambda gpu, x: list(variants))

    def _run_torch(self, x):
        self.torch_call_count += 1
        return 2 * x

    def _launch(self, variant, x):
        self.launched.append(variant)
        out = 2 * x
        if variant == "wrong":
            out *= 1.02
        elif variant == "one bad token":
            out[0, 0, -1, -1] = 0
        elif variant == "NaN":
            out[0, 0, 0, 0, 0] = torch.nan
        elif variant == "bad moments":
            attach_moments(out, RowMoments(out.new_zeros(1, 2, out[..., 0].numel()), out.shape[-1]))
        elif variant == "racy" and self.launched.count("racy") == 90:
            out[0, 0, 0, 0, 0] += 1e-4
        elif variant == "too large":
            raise triton.OutOfResources(200_000, 99_000, "shared memory")
        return out

    def timer(self, work):
        work()
        return {"slow": 9, LIBRARY: 5, "fast": 3}.get(self.launched[-1], 1)


def test_only_the_most_recent_calls_stay_verified(monkeypatch):
    monkeypatch.setattr("boxrt_kernels.tuning.dispatch.MAX_VERIFIED_CALLS", 2)
    doubler, run, checks = Doubler("fast"), KernelRunner(GPU), []
    for width in 1, 2, 1, 3, 1, 2:
        run(doubler.op, torch.randn(1, 1, 4, width, 8))
        checks.append(doubler.torch_call_count)
    assert checks == [1, 2, 2, 3, 3, 4]


@pytest.fixture
def x():
    return torch.randn(1, 1, 400, 400, 8)


def test_default_is_checked_once_for_each_shape_and_nothing_is_searched(x):
    doubler, run = Doubler("slow", "fast", LIBRARY), KernelRunner(GPU)
    for tensor in (x, x + 1, x[:, :, :5], x.transpose(2, 3), x):
        assert torch.equal(run(doubler.op, tensor), 2 * tensor)
    assert (doubler.torch_call_count, set(doubler.launched)) == (3, {"slow"})


@pytest.mark.parametrize("bug", ["wrong", "one bad token", "NaN", "bad moments", "too large"])
def test_failing_default_falls_back_to_the_library(x, bug):
    doubler, run = Doubler(bug, LIBRARY), KernelRunner(GPU)
    with pytest.warns(KernelWarning, match=f"double.*{bug}.*library"):
        assert torch.equal(run(doubler.op, x), 2 * x)
    run(doubler.op, x)
    assert doubler.launched == [bug, LIBRARY, LIBRARY]


def test_op_with_no_correct_variant_is_an_error(x):
    op = Op("double", lambda x: 2 * x, lambda variant, x: 3 * x, lambda gpu, x: ["tile", LIBRARY])
    with pytest.raises(KernelError, match="relative error"):
        KernelRunner(GPU)(op, x)
    with pytest.raises(KernelError, match="no variant"):
        Tuner(GPU)(op, x)


def test_input_that_is_not_finite_proves_nothing(x):
    doubler, run = Doubler("wrong", LIBRARY), KernelRunner(GPU)
    with pytest.raises(FloatingPointError):
        run(doubler.op, x * torch.inf)
    with pytest.warns(KernelWarning):
        run(doubler.op, x)


def test_search_times_only_variants_that_are_correct_and_deterministic(x):
    doubler = Doubler("slow", "wrong", "racy", "too large", "fast", LIBRARY)
    tuner = Tuner(GPU, timer=doubler.timer)
    assert torch.equal(tuner(doubler.op, x), 2 * x)
    (tuning,) = tuner.results.values()
    assert tuning.microseconds == {"slow": 9, "fast": 3, LIBRARY: 5}
    assert tuning.rejected.keys() == {"wrong", "racy", "too large"}
    assert "differs" in tuning.rejected["racy"]
    assert Counter(doubler.launched)["fast"] > 100


def test_tuned_variant_is_used_on_its_own_gpu_only_and_is_still_checked(x):
    doubler = Doubler("slow", "fast", LIBRARY)
    Tuner(GPU, timer=doubler.timer)(doubler.op, x)
    checks = doubler.torch_call_count
    KernelRunner(GPU)(doubler.op, x)
    assert (doubler.launched[-1], doubler.torch_call_count) == ("fast", checks + 1)
    KernelRunner(GpuInfo("another", GPU.sm))(doubler.op, x)
    assert doubler.launched[-1] == "slow"


@pytest.mark.parametrize(
    "damage", [b"", b"[]", b'{"variant": "fa', b'{"variant": "retired"}', b"\xff\xfe\xfd"]
)
def test_corrupt_entry_selects_the_default(x, damage):
    doubler = Doubler("slow", "fast", LIBRARY)
    Tuner(GPU, timer=doubler.timer)(doubler.op, x)
    (entry,) = TileCache(GPU).directory.iterdir()
    entry.write_bytes(damage)
    KernelRunner(GPU)(doubler.op, x)
    assert doubler.launched[-1] == "slow"


def test_cache_is_keyed_by_versions_and_kernel_source(monkeypatch, tmp_path):
    source = tmp_path / "package" / "kernel.py"
    source.parent.mkdir()
    source.write_text("one")
    monkeypatch.setattr(cache_module, "__file__", str(source.parent / "tuning" / "cache.py"))
    directories = [TileCache(GPU).directory]
    assert TileCache(GPU).directory == directories[0]
    source.write_text("two")
    directories.append(TileCache(GPU).directory)
    monkeypatch.setattr(torch, "__version__", "9.9")
    directories.append(TileCache(GPU).directory)
    monkeypatch.setattr(cache_module, "version", lambda package: "9.9")
    assert len({*directories, TileCache(GPU).directory}) == 4


def test_failed_write_keeps_the_old_entry(monkeypatch):
    cache = TileCache(GPU)
    cache.store("call", "old", {})

    def write_half(path, text):
        path.write_bytes(text[:10].encode())
        raise OSError("disk full")

    monkeypatch.setattr(cache_module.Path, "write_text", write_half)
    with pytest.raises(OSError, match="disk full"):
        cache.store("call", "new", {})
    assert (cache.get_best_variant("call"), len(list(cache.directory.iterdir()))) == ("old", 1)


@pytest.mark.kernel
def test_real_op_is_tuned_and_its_best_variant_cached():
    args = moved((make.plain(1, 1, 4, 4, 32), make.linear(32, 32)), torch.float16)
    variants, clock = ops.linear.variants(GPU, *args), itertools.count(100, -1)
    fake_timing = {"timer": lambda work: next(clock), "repeats": 2}
    tuner = Tuner(GPU) if DEVICE.type == "cuda" else Tuner(GPU, **fake_timing)
    tuner(ops.linear, *args)
    (tuning,) = tuner.results.values()
    assert list(tuning.microseconds) == variants
    (entry,) = tuner.cache.directory.iterdir()
    assert json.loads(entry.read_text())["variant"] == repr(tuning.best_variant)


def test_interrupted_compile_leaves_the_next_one_working(monkeypatch):
    def interrupt(*error):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(triton.AsyncCompileMode, "__exit__", interrupt)
        with pytest.raises(KeyboardInterrupt):
            compile_only(lambda: None)
    assert compile_only(lambda: None) == []
