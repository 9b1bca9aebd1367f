"""The command line. Commands import torch inside their functions, so that `--help` is quick."""

import atexit
import gc
import logging
import sys
import warnings
from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer

from pyfuse.cli.align import align
from pyfuse.cli.detect import detect
from pyfuse.cli.eval import evaluate
from pyfuse.cli.fuse import demo, fuse
from pyfuse.cli.models import doctor, export, models
from pyfuse.cli.options import with_flag_groups
from pyfuse.cli.terminal import cleaning_up_on_sigterm, plain_warnings, prepare_streams, report
from pyfuse.cli.train import train
from pyfuse.errors import PyfuseError
from pyfuse.user_code import import_code

_PLUGIN_HELP = "First import this code, which registers your own readers or models. Repeatable."
_Plugins = Annotated[list[str] | None, typer.Option("--plugin", metavar="FILE_OR_MODULE", help=_PLUGIN_HELP)]

app = typer.Typer(
    help="Fuse infrared and visible pictures.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def _import_plugins(plugins: _Plugins = None) -> None:
    for name in plugins or ():
        import_code(name)


def _with_plugins(command: Callable[..., None]) -> Callable[..., None]:
    """Lets `--plugin` follow the command's name too."""

    @wraps(command)
    def run(plugins: list[str] | None, **values: Any) -> None:
        _import_plugins(plugins)
        command(**values)

    flag = Parameter("plugins", Parameter.KEYWORD_ONLY, default=None, annotation=_Plugins)
    vars(run)["__signature__"] = Signature([*signature(command).parameters.values(), flag])
    run.__annotations__ = command.__annotations__ | {"plugins": _Plugins}
    return run


for command in (fuse, align, train, evaluate, detect, export, models, demo, doctor):
    app.command("eval" if command is evaluate else None)(_with_plugins(with_flag_groups(command)))


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # torch's compiler imports it, and it reports each frozen object as a leak
        gc.freeze()


def main(args: list[str] | None = None) -> None:
    if args is None:  # the process is ours
        # Torch's objects are many and never garbage, yet Python walks them all thrice at the start and again at exit.
        gc.set_threshold(*gc.get_threshold()[:2], 100)
        atexit.register(_skip_last_collection)
    prepare_streams()
    # A bad file gets one line from us; the decoders' own remarks on it would add more.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    for decoder in ("tifffile", "imagecodecs"):
        logging.getLogger(decoder).setLevel(logging.CRITICAL)
    try:
        with cleaning_up_on_sigterm(), plain_warnings():
            app(args, prog_name="pyfuse")
    except (PyfuseError, OSError) as error:
        report(error)
        sys.exit(1)
