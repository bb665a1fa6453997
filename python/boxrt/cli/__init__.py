"""The boxrt command's entry point. It imports little, so that signals are handled at once."""

import gc
import sys

from boxrt.cli.signals import exit_on_signals
from boxrt.errors import BoxrtError, InputError, translate_allocation_errors


def main() -> None:
    # Imports create a million long-lived objects, which take the collector over a second to scan.
    gc.set_threshold(100_000)
    try:
        with (
            exit_on_signals(),
            translate_allocation_errors(BoxrtError, "the command", "use smaller sizes or batches"),
        ):
            from boxrt.cli.commands import app

            app(prog_name="boxrt")
    except (BoxrtError, OSError) as error:
        print_error(error)
        sys.exit(2 if isinstance(error, InputError) else 1)


def print_error(error: Exception | str) -> None:
    print(f"boxrt: {error}", file=sys.stderr)
