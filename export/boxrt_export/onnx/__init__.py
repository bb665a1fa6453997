"""ONNX bundles, which are also what TensorRT engines are built from."""
