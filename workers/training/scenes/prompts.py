"""Embeds each Places365 category with SigLIP's text encoder."""

import csv
import functools
import hashlib
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from scenetag.pipeline.progress import track_progress
from scenetag.workers.models.backbones import SIGLIP
from scenetag.workers.models.scenes.directory import SceneModelDirectory
from scenetag.workers.models.siglip.text_encoder import TextEncoder
from scenetag.workers.training.features import FeatureCache, load_features, save_features

# Approximately the scale that SigLIP applies to a cosine similarity.
LOGIT_SCALE = 100
TEMPLATES = ("a photo of {}.", "this is a photo taken at {}.", "{}", "a view of {}.", "a holiday snapshot of {}.")
# Replacements for category names that are ambiguous, misspelled or meaningless in plain English.
PLAIN_NAMES = {
    "arcade": "covered arcade walkway with arches",
    "archaelogical_excavation": "archaeological excavation",
    "bakery/shop": "bakery shop",
    "berth": "sleeping berth",
    "booth/indoor": "trade show booth",
    "carrousel": "carousel",
    "childs_room": "child's room",
    "elevator/door": "elevator door",
    "excavation": "earthworks excavation",
    "galley": "galley kitchen",
    "kindergarden_classroom": "kindergarten classroom",
    "landing_deck": "aircraft carrier landing deck",
    "lock_chamber": "canal lock chamber",
    "mountain_snowy": "snowy mountain",
    "nursery": "baby nursery room",
    "raceway": "motor raceway",
    "racecourse": "horse racecourse",
    "reception": "reception desk",
    "subway_station/platform": "subway station platform",
    "temple/asia": "asian temple",
    "train_station/platform": "train station platform",
    "underwater/ocean_deep": "deep ocean underwater scene",
    "desert/vegetation": "desert with vegetation",
    "yard": "backyard",
}
# Non-scene classes. They compete with the categories, so that a close-up of a cat is not classified as a pet shop.
NOT_SCENES = (
    "close-up of a cat", "close-up of a dog", "close-up of a bird", "close-up of a wild animal", "insect",
    "close-up of a flower", "close-up of a leaf", "plate of food", "close-up of fruit", "cup with a drink",
    "close-up portrait of a face", "studio portrait", "selfie", "baby", "close-up of a hand",
    "close-up of an object", "product on a plain background", "toy", "close-up of a phone or a laptop",
    "close-up of a pizza", "close-up of a cake", "close-up of a car", "bus seen from outside",
    "sign with text", "scanned document", "receipt", "handwritten note", "screenshot", "chart",
    "logo", "cartoon drawing", "abstract pattern", "blank black image", "blank white image", "blurry picture",
    "close-up of a rabbit or a hamster", "close-up of puppies", "close-up of a reptile", "close-up of a monkey",
    "close-up of a plant", "bunch of flowers", "close-up of blossoms", "close-up of a mushroom",
    "close-up of vegetables", "close-up of a dessert", "close-up of a sandwich", "whole pizza", "bowl of soup or salad",
    "close-up of bottles", "close-up of shoes", "piece of clothing", "close-up of a watch or jewellery",
    "close-up of a cushion", "close-up of a tool", "close-up of a plastic container", "electronic device",
    "close-up of a musical instrument", "close-up of a stuffed animal", "page of a book or a menu", "sheet of music",
)  # fmt: skip


def describe_category(category: str) -> str:
    """Returns a noun phrase: "a sand desert" for `desert/sand`, "a church interior" for `church/indoor`."""
    place, _, kind = category.replace("_", " ").partition("/")
    words = PLAIN_NAMES.get(category) or (f"{place} interior" if kind == "indoor" else f"{kind} {place}".strip())
    return f"{'an' if words[0] in 'aeiou' else 'a'} {words}"


def build_prompts(category: str) -> list[str]:
    name = describe_category(category)
    description = _load_descriptions().get(category)
    return [template.format(name) for template in TEMPLATES] + (
        [f"a photo of {name}: {description}."] if description else []
    )


@functools.cache
def _load_descriptions() -> dict[str, str]:
    """Returns a model-written visual description of each category."""
    with Path(__file__).with_name("scene_descriptions.csv").open(encoding="utf-8", newline="") as file:
        return {row["category"]: row["description"] for row in csv.DictReader(file)}


def hash_prompts(categories: list[str]) -> str:
    return hashlib.sha256(repr([*map(build_prompts, categories)]).encode()).hexdigest()[:12]


def compute_prompt_weights(cache: FeatureCache, categories: list[str]) -> Tensor:
    """Returns SigLIP's logit weights [category, 768].

    If the prompts are unchanged, it reuses the shipped head's weights, which saves minutes.
    """
    shipped_model = SceneModelDirectory.load_shipped()
    if shipped_model.description.get("prompts") == hash_prompts(categories):
        return torch.from_numpy(shipped_model.load_weights()["search.weight"])
    encoder = TextEncoder(cache.settings.trunks_dir)
    means = []
    for category in track_progress(categories, "SigLIP text"):
        files = {
            prompt: cache.get_cache_path(f"{SIGLIP.version}-text", prompt.encode())
            for prompt in build_prompts(category)
        }
        if missing := [prompt for prompt, file in files.items() if not file.exists()]:
            for prompt, embedding in zip(missing, encoder.embed_texts(missing), strict=True):
                save_features(files[prompt], [embedding])
        means.append(torch.stack([load_features(file)[0] for file in files.values()]).mean(dim=0))
    return LOGIT_SCALE * functional.normalize(torch.stack(means))
