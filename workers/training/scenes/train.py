"""`scenetag train scenes`: trains a scene head on directories of photos and writes a model directory."""

import random
from collections.abc import Sequence
from pathlib import Path

import torch

from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.tags.taxonomy import load_default_mapping
from scenetag.workers.models.backbones import SIGLIP, WRN
from scenetag.workers.models.model_directory import ModelDirectory
from scenetag.workers.models.scenes.directory import BACKBONE_DIRECTORY, SceneModelDirectory
from scenetag.workers.models.scenes.head import normalize_head_input
from scenetag.workers.training.features import FeatureCache
from scenetag.workers.training.scenes.datasets import ScenePhoto
from scenetag.workers.training.scenes.fine_tuning import download_imagenet_backbone, train_backbone
from scenetag.workers.training.scenes.fitting import UNLABELED, fit_scene_head
from scenetag.workers.training.scenes.prompts import NOT_SCENES, compute_prompt_weights, hash_prompts

MIN_PHOTOS = 20
HELD_OUT_FRACTION, MAX_HELD_OUT = 0.2, 10_000


def train_scenes(
    cache: FeatureCache,
    datasets: Sequence[tuple[str, Sequence[ScenePhoto]]],
    output_directory: Path,
    *,
    seed: int,
    backbone_name: str = WRN.name,
    fine_tune_epochs: int = 0,
) -> ModelDirectory:
    photos = [photo for _, dataset_photos in datasets for photo in dataset_photos]
    if len(photos) < MIN_PHOTOS:
        raise ScenetagError(f"Training needs {MIN_PHOTOS} photos or more; the directories contain {len(photos)}.")
    categories = sorted(load_default_mapping())
    paths = [photo.path for photo in photos]
    # Runs first, so that an unreadable photo is reported before any long training step.
    siglip = torch.from_numpy(normalize_head_input("search", cache.embed_photos(SIGLIP, paths).numpy()))
    backbone = (
        WRN
        if backbone_name == WRN.name
        else download_imagenet_backbone(cache, backbone_name, output_directory / BACKBONE_DIRECTORY, paths)
    )
    fine_tuning_photos = _select_fine_tuning_photos(photos, seed) if fine_tune_epochs else {}
    if fine_tune_epochs:
        backbone = train_backbone(
            cache,
            backbone,
            [*fine_tuning_photos],
            output_directory / BACKBONE_DIRECTORY,
            epochs=fine_tune_epochs,
            seed=seed,
        )
    wrn = torch.from_numpy(normalize_head_input("scenes", cache.embed_photos(backbone, paths).numpy()))
    labels = torch.tensor([categories.index(photo.category) if photo.category else UNLABELED for photo in photos])
    class_names = [*categories, *NOT_SCENES]
    prompts = compute_prompt_weights(cache, class_names)
    unseen = torch.tensor([photo not in fine_tuning_photos for photo in photos])
    weights, voting = fit_scene_head(wrn, siglip, prompts, labels, unseen, categories=len(categories), seed=seed)
    training = {"photos": {name: len(dataset_photos) for name, dataset_photos in datasets}, "seed": seed}
    names = {"prompts": hash_prompts(class_names), "categories": categories, "not_scenes": NOT_SCENES}
    description = {**voting, "training": training, **names}
    if backbone is not WRN:
        custom_backbone = {"architecture": backbone.architecture, "sha256": backbone.checkpoint.revision}
        description["own_trunk"] = {**custom_backbone, "from": backbone_name, "fine_tuned_epochs": fine_tune_epochs}
    return SceneModelDirectory.write(output_directory, description, weights)


def _select_fine_tuning_photos(photos: Sequence[ScenePhoto], seed: int) -> dict[ScenePhoto, None]:
    """Returns the labeled photos minus a held-out set for calibration, as the backbone overfits its training set."""
    labeled = [photo for photo in photos if photo.category]
    held_out_count = min(int(HELD_OUT_FRACTION * len(labeled)), MAX_HELD_OUT)
    return dict.fromkeys(random.Random(seed).sample(labeled, len(labeled) - held_out_count))
