"""Every kernel builds for every supported GPU, with no GPU needed."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.xdist_group("compile")

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
KERNELS = {
    "_affine_kernel",
    "_apply_kernel",
    "_column_moments_kernel",
    "_flash_kernel",
    "_fused_kernel",
    "_row_moments_kernel",
    "epilogue_kernel",
    "matmul_kernel",
}


@pytest.fixture(
    scope="module", params=["defaults", pytest.param("everything", marks=pytest.mark.slow)]
)
def variants(request):
    return request.param


@pytest.fixture(scope="module")
def kernels_by_sm(variants):
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "support.compile_for", variants, *map(str, SHARED_KIB)]
    process = subprocess.run(command, env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return dict(zip(SHARED_KIB, map(json.loads, process.stdout.splitlines()), strict=True))


@pytest.mark.parametrize("sm", SHARED_KIB)
def test_kernels_compile_and_fit(kernels_by_sm, sm, variants):
    kernels = kernels_by_sm[sm]
    assert {kernel["name"] for kernel in kernels} == KERNELS
    assert [kernel for kernel in kernels if kernel["shared"] > 1024 * SHARED_KIB[sm]] == []
    expects_tma = sm == 90 or (sm > 90 and variants == "everything")
    assert any(kernel["tma"] for kernel in kernels) == expects_tma
    assert [kernel for kernel in kernels if kernel["capped"] and kernel["spilled"]] == []
    matmuls = [kernel for kernel in kernels if kernel["name"] == "matmul_kernel"]
    assert any(kernel["tensor_cores"] for kernel in matmuls)
    # On Hopper, an operand in registers can be overwritten while a matmul is still reading it.
    assert [kernel for kernel in matmuls if kernel["register_dots"]] == []
