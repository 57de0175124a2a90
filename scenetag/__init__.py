"""Tag photos with `Tagger`, or keep a searchable library with `Library`. See docs/python.md."""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "BackfillPreview",
    "BackfillResult",
    "CustomTag",
    "Duplicate",
    "ExportResult",
    "Facets",
    "InvalidArgumentError",
    "InvalidQueryError",
    "Library",
    "LibraryStatus",
    "MappingResult",
    "Match",
    "Photo",
    "PhotoError",
    "PhotoNotFoundError",
    "ProgressEvent",
    "RelocationResult",
    "ScenetagError",
    "SearchResults",
    "ServiceUnavailableError",
    "Settings",
    "SourceSummary",
    "Tag",
    "TagCount",
    "TagMappingResult",
    "Tagger",
    "TaggingResult",
    "TeachResult",
    "UnreadablePhotoError",
    "load_env_file",
]

# Searched in this order, lightest first, when a public name is first used. That keeps `import scenetag` fast.
_PUBLIC_MODULES = (
    "pipeline.errors",
    "pipeline.progress",
    "pipeline.env_file",
    "pipeline.settings",
    "api.results",
    "api.tagger",
    "api.library",
)

if TYPE_CHECKING:
    from scenetag.api.library import Library
    from scenetag.api.results import (
        BackfillPreview,
        BackfillResult,
        CustomTag,
        Duplicate,
        ExportResult,
        Facets,
        LibraryStatus,
        MappingResult,
        Match,
        Photo,
        RelocationResult,
        SearchResults,
        SourceSummary,
        TagCount,
        TagMappingResult,
        TeachResult,
    )
    from scenetag.api.tagger import Tag, Tagger, TaggingResult
    from scenetag.pipeline.env_file import load_env_file
    from scenetag.pipeline.errors import (
        InvalidArgumentError,
        InvalidQueryError,
        PhotoError,
        PhotoNotFoundError,
        ScenetagError,
        ServiceUnavailableError,
        UnreadablePhotoError,
    )
    from scenetag.pipeline.progress import ProgressEvent
    from scenetag.pipeline.settings import Settings

else:

    def __getattr__(name: str) -> object:
        if name in __all__:
            for module_name in _PUBLIC_MODULES:
                if value := getattr(importlib.import_module(f"scenetag.{module_name}"), name, None):
                    return value
        raise AttributeError(f"module 'scenetag' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
