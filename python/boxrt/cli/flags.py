"""The flags that several subcommands share."""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import Annotated, Literal, get_args, get_origin

from typer import Option

from boxrt.options import OPTION_TYPES

Model = Annotated[
    str,
    Option(
        help="modelscope-lvd, modelscope, zeroscope-lvd, zeroscope, i2vgen-xl, shapes, "
        "a diffusers pipeline's directory or Hub id, or a bundle's directory."
    ),
]
Lora = Annotated[str | None, Option(help="A name such as mcm-laion, a file, directory or Hub id.")]
LoraScale = Annotated[float | None, Option(help="The LoRA's strength; 1 by default.")]
Backend = Annotated[str, Option(help="auto, triton, torch or reference; for a bundle, its own.")]
Adapter = Annotated[str | None, Option(help="A Boximator control module's directory or Hub id.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. By default the GPU, if any.")]
Dtype = Annotated[str | None, Option(help="float16 (a GPU's default), bfloat16 or float32.")]

type Command = Callable[..., None]


def add_option_flags(*names: str) -> Callable[[Command], Command]:
    """Replace a command's `**options` with a flag for each of these generation options."""

    def decorate(command: Command) -> Command:
        *parameters, _ = signature(command, eval_str=True).parameters.values()
        flags = [_create_parameter(name) for name in names]
        vars(command)["__signature__"] = Signature([*parameters, *flags])
        return command

    return decorate


def _create_parameter(name: str) -> Parameter:
    """typer only parses the value. The library validates it, so that errors are the same."""
    optional_type, description = get_args(OPTION_TYPES[name])
    value_type = get_args(optional_type)[0]
    parsed_type = get_args(value_type)[0] if get_origin(value_type) is Annotated else value_type
    if get_origin(parsed_type) is Literal:
        parsed_type = str
    aliases = [description.flag_alias] if description.flag_alias else []
    flag = Option(f"--{name.replace('_', '-')}", *aliases, help=description.text)
    annotation = Annotated[parsed_type | None, flag]  # type: ignore[valid-type]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
