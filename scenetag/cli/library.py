"""The `Library` that commands call."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

import typer

from scenetag.cli.progress import render_progress
from scenetag.pipeline.errors import InvalidArgumentError

if TYPE_CHECKING:
    from scenetag.api.library import Library
    from scenetag.workers.batch.components import Components

# Set by `main`. None selects the defaults.
selected_components: ContextVar["Components | None"] = ContextVar("selected_components", default=None)


@contextlib.contextmanager
def open_library(*, quiet: bool = False) -> Iterator["Library"]:
    """Shows progress unless `quiet`, and turns an invalid argument into a usage error (exit status 2)."""
    from scenetag.api.library import Library

    on_progress = None if quiet else render_progress
    try:
        with Library(on_progress=on_progress, components=selected_components.get(), batch_scheduling=True) as library:
            yield library
    except InvalidArgumentError as error:
        raise typer.BadParameter(str(error)) from error
