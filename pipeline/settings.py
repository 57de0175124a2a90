"""Settings, read from `SCENETAG_*` environment variables. docs/settings.md describes each."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, SecretStr, ValidationError, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from scenetag.pipeline import cores
from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.setting_names import PREFIX, is_service_address, validate_setting_names

# Root's Postgres runs as another user, who cannot reach root's home.
ROOT_HOME = Path("/var/lib/scenetag")
RETRY_SECONDS = 10

Location = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]


def _get_default_home() -> Path:
    return ROOT_HOME if os.geteuid() == 0 else platformdirs.user_data_path("scenetag")


def _get_default_batch_size(validated_fields: dict[str, Any]) -> int:
    """At least four photos per core, so a machine with enough cores to decode for a GPU also saturates it."""
    core_count = validated_fields.get("threads") or cores.count_usable_cores()
    return 16 if core_count <= 4 else 32 if core_count <= 8 else 64


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True)

    home: Location = Field(default_factory=_get_default_home)
    cache: Location = Field(default_factory=lambda: platformdirs.user_cache_path("scenetag"))
    database_url: SecretStr | None = None
    postgres_bin_dir: Location | None = None
    broker_url: SecretStr | None = None
    lease_seconds: PositiveFloat = 60
    decode_timeout_seconds: PositiveInt = 180
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "int8", "fp32"] = "auto"
    threads: PositiveInt | None = None
    batch_size: PositiveInt = Field(default_factory=_get_default_batch_size)
    trunks_dir: Location | None = None
    scenes_model: Location | None = None
    objects_model: Location | None = None
    keywords_model: Location | None = None
    log_format: Literal["text", "json"] = "text"
    metrics_port: Annotated[int, Field(gt=0, lt=65536)] | None = None
    metrics_host: str = "127.0.0.1"
    stuck_seconds: PositiveFloat = 600
    gallery_token: SecretStr | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_environment(cls, values: dict[str, Any]) -> dict[str, Any]:
        validate_setting_names(os.environ, cls.model_fields)
        # A Kubernetes service named `scenetag-metrics` injects SCENETAG_METRICS_PORT.
        return values | {"metrics_port": None} if is_service_address(values.get("metrics_port")) else values

    @property
    def usable_cores(self) -> int:
        return self.threads or cores.count_usable_cores()

    @property
    def retry_seconds(self) -> float:
        """The delay before retrying a server that has just failed."""
        return min(RETRY_SECONDS, self.lease_seconds / 2)


def load_settings(**overrides: Any) -> Settings:
    """`overrides` take precedence over the environment."""
    try:
        return Settings(**overrides)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise ScenetagError(f"{PREFIX}{str(first_error['loc'][0]).upper()} is wrong: {first_error['msg']}.") from error
