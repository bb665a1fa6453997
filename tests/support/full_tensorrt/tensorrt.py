"""A stub of the full TensorRT, whose libraries need NVIDIA's own package index.

It is TensorRT-RTX's real API, plus TensorRT 11's real `tensorrt.plugin` source, plus the few
classes that this source needs and RTX lacks.
"""

from enum import Enum
from importlib.util import find_spec

from tensorrt_rtx import *  # noqa: F403
from tensorrt_rtx import __version__  # noqa: F401

__path__ = list(find_spec("tensorrt_bindings").submodule_search_locations)

QuickPluginCreationRequest = Enum("Request", "PREFER_JIT PREFER_AOT STRICT_JIT STRICT_AOT")
CREATORS = {}


class IPluginV3QuickAOTBuild:
    pass


class ISymExpr:
    pass


class IDimensionExpr:
    def __init__(self, value):
        self.value = value


class DimsExprs(list):
    def __init__(self, length):
        super().__init__([None] * length)


class _Registry:
    """Hides the plugin from RTX's parser, which crashes on one written in Python."""

    def register_creator(self, creator, namespace):
        CREATORS[namespace, creator.name] = creator

    def get_creator(self, name, version, namespace):
        return CREATORS[namespace, name]


get_plugin_registry = _Registry
