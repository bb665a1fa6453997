"""Selection, verification, autotuning and caching of each op's variant."""

from boxrt_kernels.tuning.cache import TileCache
from boxrt_kernels.tuning.dispatch import KernelRunner, KernelWarning
from boxrt_kernels.tuning.search import Tuner, TuningResult
from boxrt_kernels.tuning.verify import KernelError

__all__ = ["KernelError", "KernelRunner", "KernelWarning", "TileCache", "Tuner", "TuningResult"]
