"""Each program sends itself signals at fixed points. None of them imports torch."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

SCENE = Path(__file__).parents[2] / "examples/end_box.json"
PROGRAM = """
import atexit, signal, sys, time

def send(name):
    signal.raise_signal(signal.Signals[name])

def on_event(expected_event, text, action):
    def run_once(event, arguments):
        if event == expected_event and text in str(arguments) and actions:
            actions.pop()()
    actions = [action]
    sys.addaudithook(run_once)

class Finalizer:
    def __del__(self):
        send("SIGTERM")

def convert_interrupt():
    try:
        send("SIGINT")
    except KeyboardInterrupt:
        raise ImportError("initialization failed")

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
{}
from boxrt.cli import main
main()
"""
DURING_WRITE = "on_event('os.rename', '.boxrt-', lambda: send({!r}))\n"
CASES = {
    "SIGTERM during the write": (DURING_WRITE.format("SIGTERM"), signal.SIGTERM),
    "second Ctrl-C during cleanup and exit": (
        DURING_WRITE.format("SIGINT")
        + "on_event('shutil.rmtree', '.boxrt-', lambda: send('SIGINT'))\n"
        + "atexit.register(send, 'SIGINT')",
        signal.SIGINT,
    ),
    "second Ctrl-C ends a blocked exit": (
        "on_event('import', 'typer', lambda: send('SIGHUP'))\n"
        "atexit.register(lambda: (time.sleep(1.1), send('SIGINT'), time.sleep(600)))",
        signal.SIGINT,
    ),
    "early Ctrl-C": ("on_event('import', 'typer', lambda: send('SIGINT'))", signal.SIGINT),
    "import converts the interrupt": (
        "on_event('import', 'typer', convert_interrupt)",
        signal.SIGINT,
    ),
    "signal in a finalizer": (
        "on_event('import', 'typer', lambda: (bool(Finalizer()), time.sleep(600)))",
        signal.SIGTERM,
    ),
}


@pytest.mark.parametrize(("setup", "signal_number"), CASES.values(), ids=CASES)
def test_signal_ends_the_command_without_output_or_temporary_files(tmp_path, setup, signal_number):
    arguments = "preview", "--scene", SCENE, "--width", "8", "--height", "8", "-o", "boxes.gif"
    command = [sys.executable, "-c", PROGRAM.format(setup), *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stderr) == (128 + signal_number, "")
    assert list(tmp_path.iterdir()) == []


def test_ignored_signal_stays_ignored_and_handlers_are_restored(run_cli, tmp_path, monkeypatch):
    def get_handlers():
        return [signal.getsignal(x) for x in (signal.SIGHUP, signal.SIGTERM)]

    handlers, previous_handler = [], signal.signal(signal.SIGHUP, signal.SIG_IGN)
    monkeypatch.setattr("boxrt.Video.save", lambda *_: handlers.extend(get_handlers()))
    try:
        expected = get_handlers()
        run_cli("preview", "--scene", SCENE, "-o", tmp_path / "boxes.gif")
        assert get_handlers() == expected
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert (handlers[0], callable(handlers[1])) == (signal.SIG_IGN, True)
