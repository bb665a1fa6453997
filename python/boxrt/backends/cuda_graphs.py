"""The step as a CUDA graph over fixed buffers. Only a new shape is captured, never a new value."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

MAX_GRAPHS = 16  # two sizes of LVD, in batches of one to four


# Takes the latents, the timestep embedding, and a pytree of tensors that rarely change.
type Step[Conditioning] = Callable[[Tensor, Tensor, Conditioning], Tensor]
# Records a function and returns its replay, which gives its result in the same tensor each time.
type Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]


class CudaCapture:
    """Its graphs share their scratch memory, so a replay may overwrite another graph's result."""

    def __init__(self) -> None:
        # A stream of its own, since the default one belongs to whichever card captured first.
        self._stream = torch.cuda.Stream()
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    def __call__[Result](self, function: Callable[[], Result]) -> Callable[[], Result]:
        graph, previous = torch.cuda.CUDAGraph(), next(iter(self._graphs), None)
        pool = previous.pool() if previous else None
        # Thread-local, so that the host program's other threads may go on using CUDA.
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            out = function()
        self._graphs.add(graph)

        def replay() -> Result:
            graph.replay()
            return out

        return replay


class GraphedStep[Conditioning]:
    """`warm_up` runs the same work as `step` before a capture, doing all that may happen once."""

    def __init__(
        self, step: Step[Conditioning], warm_up: Step[Conditioning], capture: Capture
    ) -> None:
        self._step = step
        self._warm_up = warm_up
        self._capture = capture
        self._graphs: OrderedDict[Hashable, _Graph[Conditioning]] = OrderedDict()

    def __call__(
        self, latents: Tensor, time_embedding: Tensor, conditioning: Conditioning
    ) -> Tensor:
        shapes = latents.shape, *(None if x is None else x.shape for x in tree_leaves(conditioning))
        if shapes not in self._graphs:
            if len(self._graphs) == MAX_GRAPHS:
                self._graphs.popitem(last=False)
            self._graphs[shapes] = _Graph(
                self._step, self._warm_up, self._capture, latents, time_embedding, conditioning
            )
        self._graphs.move_to_end(shapes)
        return self._graphs[shapes](latents, time_embedding, conditioning)


class _Graph[Conditioning]:
    def __init__(
        self,
        step: Step[Conditioning],
        warm_up: Step[Conditioning],
        capture: Capture,
        latents: Tensor,
        time_embedding: Tensor,
        conditioning: Conditioning,
    ) -> None:
        inputs = tree_map_only(Tensor, torch.clone, (latents, time_embedding, conditioning))
        self._latents, self._time_embedding, *self._conditioning = tree_leaves(inputs)
        self._loaded_conditioning = tree_leaves(conditioning)
        warm_up(*inputs)
        self._replay = capture(lambda: step(*inputs))

    def __call__(
        self, latents: Tensor, time_embedding: Tensor, conditioning: Conditioning
    ) -> Tensor:
        self._latents.copy_(latents)
        self._time_embedding.copy_(time_embedding)
        for index, tensor in enumerate(tree_leaves(conditioning)):
            if tensor is not self._loaded_conditioning[index]:
                self._conditioning[index].copy_(tensor)
                self._loaded_conditioning[index] = tensor
        return self._replay().clone()  # the next replay overwrites the original
