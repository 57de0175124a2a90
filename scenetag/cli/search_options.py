"""The options that `search` and `export` share."""

from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from scenetag.api.search import FilterArguments

Text = Annotated[str | None, typer.Argument(help="What the photos show, in any language.")]
Like = Annotated[str | None, typer.Option(metavar="URI", help="Like this photo of the library, or this local file.")]
Tags = Annotated[
    list[str] | None, typer.Option("--tag", metavar="TAG", help="With this tag or group. Repeat it to require more.")
]
NotTags = Annotated[list[str] | None, typer.Option("--not-tag", metavar="TAG", help="Without this tag or group.")]
MinScore = Annotated[
    float | None,
    typer.Option(metavar="SCORE", help="The lowest score to list: of the similarity, or else of the tags."),
]
Since = Annotated[str | None, typer.Option(metavar="DATE", help="Taken in or after 2023, 2023-06 or 2023-06-21.")]
Until = Annotated[str | None, typer.Option(metavar="DATE", help="Taken in or before this year, month or day.")]
Source = Annotated[str | None, typer.Option(metavar="PREFIX", help="Under this directory or s3://bucket/prefix.")]
Near = Annotated[str | None, typer.Option(metavar="LAT,LON", help="Taken near this position, in degrees.")]
Within = Annotated[float | None, typer.Option(metavar="KM", help="How near. The default is 10.")]


def get_filter_arguments(context: typer.Context) -> "FilterArguments":
    """The command's filter options, as keyword arguments for `Library`."""
    options = context.params
    return {
        "tags": options["tags"],
        "not_tags": options["not_tags"],
        "min_score": options["min_score"],
        "since": options["since"],
        "until": options["until"],
        "source": options["source"],
        "near": options["near"],
        "within_km": options["within"],
    }
