"""Validation of the arguments that `Library` and `Tagger` share."""

import os
from collections.abc import Sequence
from typing import Any

from scenetag.pipeline.errors import InvalidArgumentError
from scenetag.pipeline.settings import Settings, load_settings

type Location = str | os.PathLike[str]


def resolve_settings(settings: Settings | None, overrides: dict[str, Any]) -> Settings:
    """`overrides` take precedence over `settings`, which take precedence over the environment."""
    if settings is not None and not overrides:
        return settings
    return load_settings(**({} if settings is None else settings.model_dump(exclude_unset=True)) | overrides)


def parse_model_names(models: Sequence[str] | None, available: Sequence[str]) -> list[str] | None:
    """Takes a sequence or a comma-separated string, and returns the names in the order of `available`."""
    if models is None:
        return None
    names = {name.strip().lower() for name in (models.split(",") if isinstance(models, str) else models)} - {""}
    if not names or not names <= set(available):
        raise InvalidArgumentError(f"Choose the models among {','.join(available)}.")
    return [model for model in available if model in names]


def validate_limit(limit: int | None) -> int | None:
    if limit is not None and limit < 1:
        raise InvalidArgumentError(f"The limit must be at least 1, not {limit}.")
    return limit
