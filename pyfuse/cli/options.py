"""Flags that several commands share."""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Option

_MODELS = "a model's name, a checkpoint, file.py:Class, module:factory, or a .pt2 or .onnx file"
METHOD_HELP = f"A folder of fused pictures, mean, max, {_MODELS}; or LABEL= before one. Repeatable."

Model = Annotated[str, Option("--model", "-m", help=f"The model: {_MODELS}.")]
Weights = Annotated[Path | None, Option(metavar="FILE", help="The weights of a model that is given as code.")]
_OVERWRITE_HELP = "Replace any file but an input, and not only an unedited result of the same sources."
Overwrite = Annotated[bool, Option("--overwrite", help=_OVERWRITE_HELP)]
Device = Annotated[str, Option(help="cpu, cuda, cuda:1 or the like; auto takes a GPU if there is one.")]
Split = Annotated[str | None, Option(help="Only this part of a data set: train, val or test.")]


@dataclass(frozen=True)
class ReadFlags:
    """How to read a pair."""

    window: Annotated[
        tuple[float, float] | None, Option(metavar="LOW HIGH", help="The infrared values to show as black and white.")
    ] = None
    black_hot: Annotated[bool, Option("--black-hot", help="The infrared is dark where it is hot.")] = False
    false_colour: Annotated[
        bool, Option("--false-colour", help="Take the brightness of coloured infrared as its intensity.")
    ] = False
    thermal_alpha: Annotated[
        bool, Option("--thermal-alpha", help="A lone picture's fourth channel is thermal, however it looks.")
    ] = False
    visible_white: Annotated[
        float | None, Option(metavar="VALUE", help="The visible sample value of white, such as 4095 for 12-bit data.")
    ] = None
    max_megapixels: Annotated[float | None, Option(help="Refuse larger pictures.  [default: 200]")] = None

    def given(self) -> dict[str, Any]:
        """The flags that the user gave, as keywords of `pyfuse.alignment.PairOptions`."""
        return {flag.name: value for flag in fields(self) if (value := getattr(self, flag.name)) is not flag.default}


@dataclass(frozen=True)
class PairFlags(ReadFlags):
    """How to read a pair, and how to lay its infrared over its visible picture."""

    align: Annotated[bool, Option("--align", help="Estimate each pair's alignment.")] = False
    alignment: Annotated[Path | None, Option(metavar="FILE", help="The JSON that `pyfuse align` wrote.")] = None
    stretch: Annotated[
        bool, Option("--stretch", help="Fit the infrared to the visible picture, whatever their shapes.")
    ] = False

    def __post_init__(self) -> None:
        if self.alignment:
            self.alignment.stat()  # a mistyped name is reported before the wait for torch


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer each field of a parameter that is a dataclass as a flag, and calls `command` with the instance."""
    groups: dict[str, Any] = {}
    flat: list[Parameter] = []
    for name, parameter in signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            flat += signature(groups[name]).parameters.values()
        else:
            flat.append(parameter)

    @wraps(command, assigned=("__module__", "__name__", "__doc__"))
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{flag.name: values.pop(flag.name) for flag in fields(group)})
        command(**values)

    vars(run)["__signature__"] = Signature([parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in flat])
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run
