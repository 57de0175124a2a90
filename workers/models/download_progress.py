"""Sends the model hub's download progress to a `ProgressTask`, in place of its own progress bar."""

from typing import Any

from tqdm import tqdm

from scenetag.pipeline.progress import ProgressTask

BYTES_PER_MEGABYTE = 10**6


def create_tqdm_class(task: ProgressTask) -> Any:
    """Returns a `tqdm_class` for `hf_hub_download` that prints nothing and reports megabytes to `task`."""

    class SilentBar(tqdm):  # type: ignore[misc]
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})

        def update(self, n: float = 1) -> None:
            self.n += n
            task.set_completed(round(self.n / BYTES_PER_MEGABYTE))

        # With these two methods, a Xet download creates no second bar for the bytes transferred.
        def update_transfer(self, _: float) -> None:
            pass

        def set_transfer_postfix_str(self, *_: Any, **__: Any) -> None:
            pass

    return SilentBar
