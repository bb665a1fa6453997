import logging
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest

from boxrt import ExportError, InputError
from boxrt_export.subprocess_runner import run_in_subprocess


def create_exec_task(code):
    return partial(exec, code, {})


def test_function_runs_in_a_child_process():
    assert run_in_subprocess("ask", os.getppid) == os.getpid()


def test_library_error_is_reduced_to_its_root_cause():
    with pytest.raises(ExportError) as exc_info:
        run_in_subprocess(
            "trace",
            create_exec_task("raise RuntimeError('pages of advice') from KeyError('an op')"),
        )
    assert str(exc_info.value) == "could not trace: KeyError: 'an op'"
    assert "pages of advice" in exc_info.value.__notes__[0]


def test_compiler_error_is_extracted_from_its_output():
    output = "g++ " + "-flag " * 200 + "\n\nOutput:\ncc1plus: fatal error: no room\nerror: more"
    with pytest.raises(ExportError) as exc_info:
        run_in_subprocess("compile", create_exec_task(f"raise RuntimeError({output!r})"))
    assert str(exc_info.value) == "could not compile: RuntimeError: cc1plus: fatal error: no room"


def test_only_the_missing_cuda_runtime_warning_is_suppressed(capfd):
    logger = logging.getLogger("torch.utils.cpp_extension")
    run_in_subprocess(
        "compile", partial(logger.warning, "No CUDA runtime is found, using %s", "/cuda")
    )
    run_in_subprocess("compile", partial(logger.warning, "The compiler is not ABI-compatible"))
    assert capfd.readouterr().err == "The compiler is not ABI-compatible\n"


def test_temporary_files_are_removed_when_the_process_exits():
    assert not Path(run_in_subprocess("create a directory", tempfile.mkdtemp)).exists()


def test_boxrt_error_keeps_its_type():
    with pytest.raises(InputError, match=r"^width$"):
        run_in_subprocess(
            "trace", create_exec_task("import boxrt; raise boxrt.InputError('width')")
        )


@pytest.mark.parametrize("status", [0, 3])
def test_unexpected_exit_is_an_error(status):
    with pytest.raises(ExportError, match=rf"could not build: .*exit status {status}"):
        run_in_subprocess("build", create_exec_task(f"import os; os._exit({status})"))


def test_worker_cleans_up_and_exits_when_its_parent_is_killed(tmp_path):
    task_source = "import time; print('started', flush=True); time.sleep(60); print('orphan')"
    code = (
        "from functools import partial;"
        "from boxrt_export.subprocess_runner import run_in_subprocess;"
        f"run_in_subprocess('wait', partial(exec, {task_source!r}))"
    )
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, env=env) as caller:
        assert caller.stdout.readline() == b"started\n"
        caller.kill()
        assert caller.stdout.read() == b""  # EOF comes only after the worker has exited too
    assert list(tmp_path.iterdir()) == []
