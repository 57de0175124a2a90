"""`train` and `eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from scenetag.cli.output import AsJson, print_json, print_table

if TYPE_CHECKING:
    from scenetag.workers.models.model_directory import ModelDirectory
    from scenetag.workers.training.features import FeatureCache

train = typer.Typer(help="Train a head. Features are cached, so a stopped job resumes.", no_args_is_help=True)
evaluate = typer.Typer(help="Measure the selected heads on labelled photos.", no_args_is_help=True)

SCENES_HELP = "A directory for each Places365 category"
OBJECTS_HELP = "A COCO JSON file or its directory, or a PASCAL VOC directory"

Out = Annotated[Path, typer.Option(help="The model directory to write.", file_okay=False)]
Limit = Annotated[
    int | None, typer.Option(min=1, help="Use at most this many photos of a set, spread over its classes.")
]
Seed = Annotated[int, typer.Option(min=0, help="The random seed.")]


def _create_feature_cache() -> "FeatureCache":
    from scenetag.pipeline.settings import load_settings
    from scenetag.workers.training.features import FeatureCache

    return FeatureCache(load_settings())


def _print_trained_model(kind: str, out: Path, directory: "ModelDirectory", as_json: bool) -> None:
    if as_json:
        print_json({"folder": str(out), "version": directory.version})
    else:
        print(f"Wrote {directory.version}. To use it, set SCENETAG_{kind.upper()}_MODEL={out.resolve()}")


@train.command("scenes")
def train_scenes(
    directories: Annotated[list[Path], typer.Argument(help=f"{SCENES_HELP}, or unlabelled photos.")],
    out: Out = Path("scenes-model"),
    backbone: Annotated[
        str,
        typer.Option(
            "--trunk", help="wrn-50-2, resnet-50, resnet-200, resnext-50, resnext-101, or any ResNet of timm's."
        ),
    ] = "wrn-50-2",
    fine_tune: Annotated[
        bool, typer.Option("--fine-tune", help="Train the whole backbone too. Slow without a GPU.")
    ] = False,
    epochs: Annotated[int, typer.Option(min=1, help="The number of fine-tuning epochs.")] = 10,
    limit: Limit = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Fit the scene head to the labels and to SigLIP's answers."""
    from scenetag.workers.training.scenes.datasets import read_scene_photos
    from scenetag.workers.training.scenes.train import train_scenes

    sets = [
        (directory.resolve().name, read_scene_photos(directory, limit=limit, seed=seed)) for directory in directories
    ]
    fine_tune_epochs = epochs if fine_tune else 0
    trained = train_scenes(
        _create_feature_cache(), sets, out, seed=seed, backbone_name=backbone.lower(), fine_tune_epochs=fine_tune_epochs
    )
    _print_trained_model("scenes", out, trained, as_json)


@train.command("objects")
def train_objects(
    paths: Annotated[list[Path], typer.Argument(help=f"{OBJECTS_HELP}. DETR labels what a set leaves unmarked.")],
    out: Out = Path("objects-model"),
    members: Annotated[int, typer.Option(min=1, help="How many separately seeded heads vote.")] = 7,
    epochs: Annotated[int, typer.Option(min=1)] = 6,
    mirror: Annotated[
        bool, typer.Option("--mirror", help="Train on mirror images too. Doubles the cache and the memory.")
    ] = False,
    limit: Limit = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Train OverFeat's heads."""
    from scenetag.workers.training.objects.datasets import read_object_set
    from scenetag.workers.training.objects.train import train_objects

    sets = [read_object_set(path, limit=limit, seed=seed) for path in paths]
    trained = train_objects(
        _create_feature_cache(), sets, out, members=members, epochs=epochs, seed=seed, mirror=mirror
    )
    _print_trained_model("objects", out, trained, as_json)


@train.command("keywords")
def train_keywords(
    directories: Annotated[list[Path], typer.Argument(help="Photos, with their tags in labels.json.")],
    out: Out = Path("keywords-model"),
    labels: Annotated[
        Path | None, typer.Option(help="One labels file for all the directories.", exists=True, dir_okay=False)
    ] = None,
    vocabulary: Annotated[
        Path | None, typer.Option(help="Default: the shipped vocabulary.", exists=True, dir_okay=False)
    ] = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Fit the keyword head and the verifier of object tags."""
    from scenetag.workers.training.keywords.datasets import read_labeled_photos
    from scenetag.workers.training.keywords.train import train_keywords

    photos = read_labeled_photos(directories, labels)
    trained = train_keywords(_create_feature_cache(), photos, vocabulary, out, seed=seed)
    _print_trained_model("keywords", out, trained, as_json)


@evaluate.command("keywords")
def evaluate_keywords(
    directory: Annotated[Path, typer.Argument(help="Photos with a verdicts.json, or a subdirectory for each subject.")],
    limit: Limit = None,
    as_json: AsJson = False,
) -> None:
    """Confirmed tags per photo and precision, or how often each subject gets its name and a wrong object tag."""
    from scenetag.workers.training.keywords.evaluate import evaluate_keywords

    rows = evaluate_keywords(_create_feature_cache(), directory, limit=limit)
    (print_json if as_json else print_table)(rows)


@evaluate.command("scenes")
def evaluate_scenes(
    directory: Annotated[Path, typer.Argument(help=f"{SCENES_HELP}.")], limit: Limit = None, as_json: AsJson = False
) -> None:
    """Top-1 and top-5 accuracy in percent, raw and mapped, with SigLIP's vote and without."""
    from scenetag.workers.training.scenes.datasets import read_scene_photos
    from scenetag.workers.training.scenes.evaluate import evaluate_scenes

    rows = evaluate_scenes(_create_feature_cache(), read_scene_photos(directory, limit=limit))
    if as_json:
        print_json(rows)
    else:
        print_table([{"models": name, **{row["models"]: row[name] for row in rows}} for name in [*rows[0]][1:]])


@evaluate.command("objects")
def evaluate_objects(
    path: Annotated[Path, typer.Argument(help=f"{OBJECTS_HELP}.")],
    ablations: Annotated[bool, typer.Option(help="Also measure the method without each of its steps.")] = True,
    limit: Limit = None,
    as_json: AsJson = False,
) -> None:
    """Average precision at an overlap of 0.5, and the precision and recall of the tags, in percent."""
    from scenetag.workers.training.objects.datasets import read_object_set
    from scenetag.workers.training.objects.evaluate import evaluate_objects

    report = evaluate_objects(_create_feature_cache(), read_object_set(path, limit=limit), ablations=ablations)
    if as_json:
        print_json(report)
        return
    for table in filter(None, map(report.pop, ("classes", "tags", "votes", "ablations"))):
        print_table(table)
        print()
    print_table([report])
