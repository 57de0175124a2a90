"""Pretrained weights: from the model hub at a pinned revision, or from a directory that the user names."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

from scenetag.pipeline.errors import ScenetagError, ServiceUnavailableError, get_first_line
from scenetag.pipeline.progress import ProgressTask

WEIGHTS_FILE = "model.safetensors"
MAX_HUB_TIMEOUT_SECONDS = 3600

log = logging.getLogger(__name__)


def compute_file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def limit_hub_timeouts() -> None:
    from huggingface_hub import constants

    # Proxies advise HF_HUB_ETAG_TIMEOUT=1500000000, which overflows in the HTTP client. It overrides any argument.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_HUB_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_HUB_TIMEOUT_SECONDS)


@dataclass(frozen=True)
class LocalWeights:
    """Weights inside a model directory. `revision` is their SHA-256."""

    path: Path
    revision: str

    def resolve_directory(self, trunks_dir: Path | None, *, also: tuple[str, ...] = ()) -> Path:
        if compute_file_sha256(self.path / WEIGHTS_FILE) != self.revision:
            raise ScenetagError(f"{self.path / WEIGHTS_FILE} is not the file that its head was trained on.")
        return self.path


@dataclass(frozen=True)
class Checkpoint:
    repository: str
    revision: str
    sha256: str
    megabytes: int
    # Downloaded with the weights, so that the commands that read them later work offline.
    companion_files: tuple[str, ...] = ()

    def resolve_directory(self, trunks_dir: Path | None, *, also: tuple[str, ...] = ()) -> Path:
        """Returns the directory that holds the weights, `config.json` and the files in `also`. May download them."""
        file_names = ("config.json", *also, WEIGHTS_FILE)
        if trunks_dir is not None:
            return self._verify_directory(trunks_dir / self.repository.split("/")[1], file_names)
        if not self.find_cached_file(WEIGHTS_FILE):
            log.info("Downloading %s (%s MB), once.", self.repository, f"{self.megabytes:,}")
            file_names = (*self.companion_files, *file_names)
        return [self.find_cached_file(name) or self._download_file(name) for name in file_names][-1].parent

    def find_cached_file(self, name: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(self.repository, name, revision=self.revision)
        return Path(cached) if isinstance(cached, str) else None

    def _verify_directory(self, directory: Path, file_names: tuple[str, ...]) -> Path:
        remediation = f"Put {', '.join(file_names)} of {self.repository} at revision {self.revision} there."
        if missing := [name for name in file_names if not (directory / name).is_file()]:
            raise ScenetagError(f"{directory} lacks {missing[0]}. {remediation}")
        # The results of other weights would be stored under this backbone's version.
        if compute_file_sha256(directory / WEIGHTS_FILE) != self.sha256:
            raise ScenetagError(
                f"{directory / WEIGHTS_FILE} is not the file that the heads were trained on. {remediation}"
            )
        return directory

    def _download_file(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        from scenetag.workers.models.download_progress import create_tqdm_class

        limit_hub_timeouts()
        try:
            with ProgressTask(f"Downloading {name}, MB", self.megabytes if name == WEIGHTS_FILE else None) as task:
                tqdm_class = create_tqdm_class(task)
                return Path(hf_hub_download(self.repository, name, revision=self.revision, tqdm_class=tqdm_class))
        except Exception as error:  # The hub client propagates the errors of whichever transport it used.
            raise ServiceUnavailableError(
                f"Cannot download {self.repository}: {get_first_line(error)}. Check the network and free disk space, "
                "or set SCENETAG_TRUNKS_DIR to a directory of downloaded backbones."
            ) from error
