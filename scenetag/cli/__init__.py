"""The `scenetag` command. Commands import what they need when they run, which keeps `--help` quick."""

import logging
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, override

import typer

from scenetag.cli import (
    exporting,
    mappings,
    models,
    operating,
    querying,
    searching,
    serving,
    status,
    tagging,
    teaching,
    worker,
)
from scenetag.cli.library import selected_components
from scenetag.cli.output import print_message
from scenetag.cli.progress import render_progress
from scenetag.pipeline.env_file import load_env_file
from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.progress import use_progress_callback

if TYPE_CHECKING:
    from scenetag.workers.batch.components import Components

app = typer.Typer(
    help="Tag photo libraries in bulk, and query the tags in SQL.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _module in (tagging, worker, searching, querying, serving, teaching, mappings, exporting, status, operating):
    for _name, _command in _module.COMMANDS.items():
        # A query may begin with a `--` comment.
        app.command(_name, context_settings={"ignore_unknown_options": _name == "sql"})(_command)
app.add_typer(models.train, name="train")
app.add_typer(models.evaluate, name="eval")


@app.callback()
def _limit_blas_threads(context: typer.Context) -> None:
    # The heads' matrices are small, and NumPy's idle threads would spin on the cores that the models and Postgres need.
    if context.invoked_subcommand not in ("train", "eval", "search"):
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


class _MessageHandler(logging.Handler):
    @override
    def emit(self, record: logging.LogRecord) -> None:
        is_own_error = record.levelno >= logging.ERROR and record.name.startswith("scenetag.")
        print_message(("scenetag: " if is_own_error else "") + record.getMessage())
        if is_own_error and record.exc_info:
            traceback.print_exception(*record.exc_info)


def main(components: "Components | None" = None) -> None:
    """`components` replaces the model registry, the inference engine or the decoders."""
    selected_components.set(components)
    logging.basicConfig(level=logging.ERROR, handlers=[_MessageHandler()])
    logging.getLogger("scenetag").setLevel(logging.INFO)
    # These end a command as Ctrl-C does: leases are released and the embedded server stops.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, signal.default_int_handler)
    try:
        load_env_file(Path(".env"))
        with use_progress_callback(render_progress):
            app(prog_name="scenetag")
    except ScenetagError as error:
        print_message(f"scenetag: {error}")
        sys.exit(1)
    except OSError as error:
        location = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        print_message(f"scenetag: {location}{error.strerror or error}.")
        sys.exit(1)
