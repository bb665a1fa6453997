"""The subcommands. Each imports what it needs when it runs, so --help is quick."""

from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand

import boxrt
from boxrt.cli.annotate import annotate
from boxrt.cli.doctor import doctor
from boxrt.cli.evaluate import evaluate
from boxrt.cli.export import export
from boxrt.cli.generate import generate
from boxrt.cli.import_tracks import import_tracks
from boxrt.cli.preview import preview
from boxrt.cli.serve import serve
from boxrt.cli.train import train
from boxrt.cli.tune import tune


class _StrictCommand(TyperCommand):
    """Rejects a repeated flag that takes one value. typer would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, occurrences = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(occurrences).items():
            if count > 1 and not parameter.multiple:
                flags = "/".join([*parameter.opts, *parameter.secondary_opts])
                raise boxrt.InputError(f"{flags}: it is given {count} times; give it once")
        return super().parse_args(ctx, args)


app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

_COMMANDS: dict[str, Callable[..., None]] = {
    "generate": generate,
    "preview": preview,
    "import": import_tracks,
    "serve": serve,
    "export": export,
    "tune": tune,
    "doctor": doctor,
    "annotate": annotate,
    "train": train,
    "eval": evaluate,
}
for name, command in _COMMANDS.items():
    app.command(name, cls=_StrictCommand)(command)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"boxrt {boxrt.__version__}")
        raise typer.Exit


@app.callback()
def _handle_global_flags(
    version: Annotated[
        bool,
        Option(
            "--version", help="Show the version and exit.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Make a video whose objects move where you put boxes."""
