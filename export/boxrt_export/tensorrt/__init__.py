"""TensorRT bundles, and the plugin that puts the Triton kernel inside an engine."""
