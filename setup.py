"""pyproject.toml describes the package. This adds the C library to it, on request:

BOXRT_BUILD_NATIVE=1 pip install --no-build-isolation .
"""

import os
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildWithCMake(build_ext):
    def run(self) -> None:
        from torch.utils import cmake_prefix_path

        prefix = Path(self.build_lib, "boxrt", "native").absolute()
        self.spawn(["cmake", "-B", self.build_temp, f"-DCMAKE_PREFIX_PATH={cmake_prefix_path}"])
        self.spawn(["cmake", "--build", self.build_temp, "--parallel"])
        self.spawn(["cmake", "--install", self.build_temp, "--prefix", str(prefix)])


if os.environ.get("BOXRT_BUILD_NATIVE") == "1":
    setup(ext_modules=[Extension("boxrt.native", [])], cmdclass={"build_ext": BuildWithCMake})
else:
    setup()
