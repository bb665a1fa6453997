"""CUDA graph semantics on the CPU: replay runs the recorded operators, and no Python."""

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class FakeCudaGraph(TorchDispatchMode):
    """Records operators inside a `with` block: tensors by reference, and the rest by value."""

    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        outputs = operator(*args, **kwargs)
        self._calls.append((operator, args, kwargs, tree_leaves(outputs)))
        return outputs

    def replay(self):
        for operator, args, kwargs, buffers in self._calls:
            for buffer, output in zip(buffers, tree_leaves(operator(*args, **kwargs)), strict=True):
                # The output of a view or an in-place operator is already in its buffer.
                if isinstance(buffer, Tensor) and buffer.data_ptr() != output.data_ptr():
                    buffer.copy_(output)
