"""A bundle reveals no directory of the machine that exported it."""

import os
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
import torch

import boxrt
from boxrt_export.destination import list_files


def read_files_and_archive_members(bundle):
    for name in list_files(bundle):
        yield name, (bundle / name).read_bytes()
        if zipfile.is_zipfile(bundle / name):
            with zipfile.ZipFile(bundle / name) as archive:
                yield from ((member, archive.read(member)) for member in archive.namelist())


def find_local_paths(bundle):
    directories = (
        *boxrt.__path__,
        *torch.__path__,
        sys.prefix,
        sys.base_prefix,
        tempfile.gettempdir(),
        Path.home(),
        Path.cwd(),
        bundle.parents[1],  # which also holds the source models
    )
    return [
        (name, directory)
        for name, content in read_files_and_archive_members(bundle)
        for directory in directories
        if os.fsencode(f"{directory}/") in content
    ]


@pytest.mark.xdist_group("native")
def test_native_bundle_contains_no_local_path(native_bundle):
    assert find_local_paths(native_bundle) == []


@pytest.mark.xdist_group("onnx")
def test_onnx_bundle_contains_no_local_path(onnx_bundle):
    assert find_local_paths(onnx_bundle) == []


@pytest.mark.xdist_group("lvd")
def test_lvd_bundle_contains_no_local_path(lvd_export):
    assert find_local_paths(lvd_export.bundle) == []


@pytest.mark.xdist_group("float16")
def test_tensorrt_bundle_contains_no_local_path(float16_export):
    assert find_local_paths(float16_export.tensorrt) == []


@pytest.mark.gpu
@pytest.mark.xdist_group("native")
def test_native_cuda_bundle_contains_no_local_path(native_cuda_bundle):
    assert find_local_paths(native_cuda_bundle) == []
