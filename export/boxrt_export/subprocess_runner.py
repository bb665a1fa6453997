"""Runs an export stage in a subprocess.

Compilers crash, and the exporters keep gigabytes of weights in their global state. Neither then
reaches the caller. `multiprocessing` would not do: it runs the caller's script a second time.
"""

import gc
import logging
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from boxrt.errors import BoxrtError, ExportError
from boxrt_export.stage import stage

_SIGKILL = 9  # which `signal` lacks on Windows


def run_in_subprocess[Result](action: str, function: Callable[[], Result]) -> Result:
    """`function` and its result must be picklable. Its error or crash is raised here."""
    with TemporaryDirectory(prefix="boxrt-", ignore_cleanup_errors=True) as scratch:
        env = os.environ | {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "TRITON_INTERPRET": "0",  # or Triton cannot compile
            "TRITON_DISABLE_LINE_INFO": "1",  # it would embed the exporter's paths
            # Inductor would leave its headers behind, and a copy of the weights.
            "TMPDIR": scratch,
            "TORCHINDUCTOR_CACHE_DIR": scratch,
        }
        with Path(scratch, "work").open("wb") as file:
            pickle.dump(function, file)
        command = [sys.executable, "-P", "-m", __name__, action, scratch]
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=env) as child:
            try:
                status = child.wait()
            finally:
                child.kill()
        if not (outcome_file := Path(scratch, "outcome")).exists():
            raise ExportError(f"could not {action}: {_describe_exit(status)}")
        outcome: Result | BoxrtError = pickle.loads(outcome_file.read_bytes())
    if isinstance(outcome, BoxrtError):
        raise outcome
    return outcome


def _describe_exit(status: int) -> str:
    if status == -_SIGKILL:
        return "its process was killed, most likely because memory ran out"
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"its process died ({cause})"


def _run_child(action: str, scratch: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the caller reports it
    gc.set_threshold(100_000)  # imports and tracing allocate millions of long-lived objects
    threading.Thread(target=_exit_with_parent, args=[scratch], daemon=True).start()
    _suppress_irrelevant_warnings()
    try:
        with stage(action), Path(scratch, "work").open("rb") as file:
            outcome = pickle.load(file)()
    except BoxrtError as error:
        if error.__cause__ is not None:  # which pickling drops
            error.add_note("".join(traceback.format_exception(error.__cause__)))
        outcome = error
    Path(scratch, "outcome").write_bytes(pickle.dumps(outcome))


def _suppress_irrelevant_warnings() -> None:
    # For each graph, PyTorch reports that torchvision is missing, and its own deprecations.
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # float32 is exact on purpose
    # Logged on a system with a CUDA toolkit and no GPU, even when compiling for the CPU.
    logging.getLogger("torch.utils.cpp_extension").addFilter(
        lambda record: not record.getMessage().startswith("No CUDA runtime is found")
    )


def _exit_with_parent(scratch: str) -> None:
    os.read(sys.stdin.fileno(), 1)  # nothing is sent, so this returns when the pipe closes
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    _run_child(*sys.argv[1:])
