"""The models of this installation."""

import functools
import importlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.records import Versions
from scenetag.pipeline.settings import Settings
from scenetag.pipeline.tags.catalog import ModelCatalog
from scenetag.workers.models.builtin import SPEC_MODULES
from scenetag.workers.models.spec import ModelSpec


class ModelRegistry:
    """The built-in models and `extra_specs`. Heads are read once, so the weights that run match `versions`."""

    def __init__(self, settings: Settings, extra_specs: Sequence[ModelSpec] = ()) -> None:
        self._settings = settings
        specs = [*_build_builtin_specs(settings), *extra_specs]
        derivations = tuple(derivation for spec in specs for derivation in spec.derivations)
        detection_models = [spec.name for spec in specs if spec.detect]
        _require_unique("name", [spec.name for spec in specs] + [derivation.name for derivation in derivations])
        _require_unique("tag kind", [derivation.kind for derivation in derivations])
        _require_unique("table", ["ledger.detections" for _ in detection_models])

        self.specs = {spec.name: spec for spec in specs}
        self.names = tuple(self.specs)
        self.graphs = {spec.name: spec.graph for spec in specs}
        self.versions = _get_versions(specs)
        self.catalog = ModelCatalog(
            versions=self.versions,
            embedding_models=tuple(spec.name for spec in specs if not spec.detect),
            detection_model=next(iter(detection_models), None),
            derivations=derivations,
        )

    @functools.cached_property
    def custom_settings(self) -> dict[str, list[str]]:
        """The `*_model` settings without which a model or derivation would have another version, by its name."""
        settings_by_name = defaultdict(list)
        for setting, path in self._settings:
            if setting.endswith("_model") and path:
                shipped_specs = _build_builtin_specs(self._settings.model_copy(update={setting: None}))
                for name, version in _get_versions(shipped_specs).items():
                    if self.versions.get(name) != version:
                        settings_by_name[name].append(setting)
        return dict(settings_by_name)

    def get_input_sides(self, models: Iterable[str]) -> set[int]:
        """Returns the side lengths, in pixels, of the square inputs of `models`."""
        return {side for model in models for side in self.graphs[model].sides}


def _build_builtin_specs(settings: Settings) -> list[ModelSpec]:
    return [importlib.import_module(name).build_spec(settings) for name in SPEC_MODULES.values()]


def _get_versions(specs: Sequence[ModelSpec]) -> Versions:
    derivation_versions = {item.name: item.version for spec in specs for item in spec.derivations}
    return {spec.name: spec.version for spec in specs} | derivation_versions


def _require_unique(description: str, values: Sequence[str]) -> None:
    if duplicates := [value for value, count in Counter(values).items() if count > 1]:
        raise ScenetagError(f"Two models or derivations use the {description} {duplicates[0]!r}.")
