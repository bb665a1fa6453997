"""Writes bundles: ONNX graphs, TensorRT engines, or compiled graphs for the native runtime."""
