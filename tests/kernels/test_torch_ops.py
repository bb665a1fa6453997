"""The PyTorch implementations work without Triton, and with xformers' attention."""

import subprocess
import sys
from types import SimpleNamespace

import torch

from boxrt_kernels import ops
from boxrt_kernels.sdpa import run_torch_op_with_xformers
from support.compare import relative_error


def test_torch_ops_need_neither_triton_nor_boxrt():
    program = """
import sys
sys.modules["triton"] = sys.modules["boxrt"] = None
import torch
from boxrt_kernels import ops, tuning
print(list(ops.box_attention.run_torch(torch.ones(1, 1, 2, 2, 48), None, 16).shape))
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.stdout == "[1, 1, 2, 2, 16]\n", process.stderr


def test_xformers_is_given_its_own_layout_and_only_on_request(monkeypatch):
    shapes = []

    def memory_efficient_attention(query, key, value):
        shapes.append(list(key.shape))
        scores = torch.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), value)

    module = SimpleNamespace(memory_efficient_attention=memory_efficient_attention)
    monkeypatch.setitem(sys.modules, "xformers.ops", module)
    args = torch.randn(1, 3, 2, 5, 96), torch.randn(1, 3, 8, 64), 16
    actual = run_torch_op_with_xformers(ops.box_attention, *args)
    assert relative_error(actual, ops.box_attention.run_torch(*args)) < 1e-6
    assert shapes == [[3, 18, 2, 16]]


def test_more_sequences_than_a_cuda_grid_holds_are_split(monkeypatch):
    args = torch.randn(1, 7, 2, 2, 48), torch.randn(1, 7, 3, 32), 16
    whole = ops.box_attention.run_torch(*args)
    monkeypatch.setattr("boxrt_kernels.sdpa._MAX_SEQUENCES", 3)
    assert relative_error(ops.box_attention.run_torch(*args), whole) < 1e-6
