"""`serve`."""

import contextlib
from typing import Annotated

import typer

from scenetag.cli.library import open_library
from scenetag.cli.output import AsJson, print_message, print_result


def serve_gallery(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    as_json: AsJson = False,
) -> None:
    """Serve the gallery and its JSON API until Ctrl-C."""
    from scenetag.web import access, server

    with server.create_listener(host, port) as listener, open_library() as library:
        token = access.resolve_token(library.settings)
        library.get_database()
        with contextlib.suppress(KeyboardInterrupt):
            url = server.build_url(listener, token)
            print_result({"url": url}, url, as_json=as_json)
            print_message("The gallery is at that address until you press Ctrl-C.")
            server.run_server(library, listener, token)


COMMANDS = {"serve": serve_gallery}
