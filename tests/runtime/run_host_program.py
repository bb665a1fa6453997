"""A host program for the checks that need a fresh process, or one that exits.

Importing torch takes seconds, so it does that once and runs each scenario in a forked child.
"""

import atexit
import gc
import hashlib
import logging
import os
import signal
import sys
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import boxrt

OPTIONS = {"seed": 1, "num_frames": 2, "num_inference_steps": 3, "width": 16, "height": 16}
logging.getLogger("boxrt.request").setLevel(logging.ERROR)  # the size is far from the trained one


def exit_during_generation(runtimes):
    print(hashlib.sha256(runtimes[0].generate("a ball", **OPTIONS).frames.tobytes()).hexdigest())
    started = threading.Event()
    request = boxrt.Request("a ball", num_inference_steps=500, on_step=lambda *_: started.set())
    runtimes[0].submit(request)
    started.wait()


def terminate_after_generation(runtimes):
    runtimes[0].generate("a ball", **OPTIONS)
    signal.raise_signal(signal.SIGTERM)


def exit_while_a_worker_releases_its_model(runtimes):
    atexit.register(generate_in_exit_handler, runtimes.pop())
    runtime, dropped, started = runtimes.pop(), threading.Event(), threading.Event()
    weakref.finalize(runtime._runner, release_slowly, started)
    runtime.submit(boxrt.Request("a ball", **OPTIONS, on_step=lambda *_: dropped.wait()))
    del runtime
    dropped.set()
    started.wait()


def release_slowly(started):
    """Takes a second of torch calls, each of which releases the GIL."""
    import torch

    started.set()
    for _ in range(100):
        torch.ones(64, 64).sum()
        time.sleep(0.01)
    print("model released")


def generate_in_exit_handler(runtime):
    print("exit handler started")
    print(len(runtime.generate("a ball", **OPTIONS).frames), "frames")
    print("workers:", [thread.name for thread in threading.enumerate()].count("boxrt"))


def main():
    gc.disable()  # collections would take a second of the imports' time
    sys.stdout.reconfigure(line_buffering=True)
    with ThreadPoolExecutor(2) as pool:  # the first loads, which also import the libraries
        runtimes = list(pool.map(lambda _: boxrt.load("shapes", device="cpu"), range(2)))
    warnings.filterwarnings("ignore", ".*is multi-threaded")  # the libraries' idle native threads
    for scenario in (
        exit_during_generation,
        terminate_after_generation,
        exit_while_a_worker_releases_its_model,
    ):
        if (pid := os.fork()) == 0:
            scenario(runtimes)
            return
        print(scenario.__name__, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


if __name__ == "__main__":
    main()
