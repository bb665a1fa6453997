"""The model registry, downloads, and model descriptors."""

DEFAULT_MODEL = "modelscope-lvd"
