import os
import shutil
import subprocess
import sys
from pathlib import Path

import av
import pytest

# Groups are scheduled first, so that these long tests do not end the run on a single worker.
pytestmark = pytest.mark.xdist_group("subprocess")

ROOT = Path(__file__).parents[1]


def install_package(directory, **extra_environment):
    source, site_directory = directory / "source", directory / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    flags = "--no-deps", "--no-index", "--no-build-isolation", "--target", site_directory
    command = [sys.executable, "-m", "pip", "install", *flags, source]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | extra_environment)
    shutil.rmtree(source)
    return site_directory


@pytest.mark.slow
def test_c_library_is_installed_on_request(tmp_path):
    native = install_package(tmp_path, BOXRT_BUILD_NATIVE="1") / "boxrt/native"
    prefix = f"-DCMAKE_PREFIX_PATH={native}"
    subprocess.run(["cmake", "-S", ROOT / "runtime/examples", "-B", tmp_path, prefix], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    process = subprocess.run([tmp_path / "move_box", "absent", *"--01"], capture_output=True)
    assert b"cannot open absent/manifest.json" in process.stderr


def test_installed_package_generates_outside_the_checkout(tmp_path):
    site_directory = install_package(tmp_path)
    assert not (site_directory / "boxrt/native").exists()
    installed, checked_out = (
        root / "boxrt/serve/editor" for root in (site_directory, ROOT / "python")
    )
    assert {path.name for path in installed.iterdir()} == {
        path.name for path in checked_out.iterdir()
    }

    def run_command(*command):
        env = os.environ | {"PYTHONPATH": str(site_directory)}
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True)

    program = "import boxrt as a, boxrt_kernels as b, boxrt_export.native as c; print(a, b, c)"
    assert run_command(sys.executable, "-c", program).count(str(site_directory)) == 3
    flags = "--model", "shapes", "--scene", ROOT / "examples/end_box.json", "--steps", "2"
    run_command(site_directory / "bin/boxrt", "generate", "a red ball", *flags, "-o", "ball.mp4")
    with av.open(tmp_path / "ball.mp4") as container:
        assert len(list(container.decode(video=0))) == 16


def test_make_test_reports_the_required_python_version(tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".python-version").write_text("3.0\n")
    env = {"PATH": os.environ["PATH"], "PYTHON": sys.executable}
    process = subprocess.run(["make", "test"], cwd=tmp_path, env=env, capture_output=True)
    assert (process.returncode, process.stdout, process.stderr.count(b"\n")) == (2, b"", 1)
    assert b"need Python 3.0" in process.stderr
    assert not (tmp_path / ".venv").exists()
