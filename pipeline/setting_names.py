"""Detects misspelt settings, which would otherwise be ignored in favour of their defaults."""

import difflib
import re
from collections.abc import Collection, Mapping

from scenetag.pipeline.errors import ScenetagError

PREFIX = "SCENETAG_"
# The similarity from which a name with a misspelt prefix is taken for a setting.
MIN_PREFIX_SIMILARITY = 0.8

# Kubernetes injects these for every service, so for one named `scenetag` or `scenetag-redis` too.
_SERVICE_VARIABLE = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)")


def is_service_address(value: object) -> bool:
    """Returns whether `value` is what Kubernetes injects as NAME_PORT for the service NAME."""
    return isinstance(value, str) and value.startswith(("tcp://", "udp://", "sctp://"))


def validate_setting_names(variables: Mapping[str, str], field_names: Collection[str]) -> None:
    """Raises for a non-empty variable that is meant as a setting and is none of `field_names`."""
    suffixes = [field.upper() for field in field_names]
    for name, value in variables.items():
        prefix, _, suffix = name.upper().partition("_")
        if f"{prefix}_" == PREFIX:
            is_injected = _SERVICE_VARIABLE.fullmatch(name) or (name.endswith("_PORT") and is_service_address(value))
            is_misspelt = suffix not in suffixes and not is_injected
        else:
            is_misspelt = suffix in suffixes and _compute_similarity(f"{prefix}_", PREFIX) >= MIN_PREFIX_SIMILARITY
        if value and is_misspelt:
            nearest = max(suffixes, key=lambda candidate: _compute_similarity(suffix, candidate))
            raise ScenetagError(f"{name} is not a setting. The nearest is {PREFIX}{nearest}. Correct it, or unset it.")


def _compute_similarity(first: str, second: str) -> float:
    return difflib.SequenceMatcher(None, first, second).ratio()
