"""Fused Triton kernels for video U-Nets, each defined by a PyTorch implementation."""
