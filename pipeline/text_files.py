"""Reading the small text files that users write."""

from pathlib import Path

from scenetag.pipeline.errors import ScenetagError

MAX_TEXT_BYTES = 1_000_000


def read_text(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(MAX_TEXT_BYTES + 1)
    if len(content) > MAX_TEXT_BYTES:
        raise ScenetagError(f"{path} is too large: the limit is {MAX_TEXT_BYTES:,} bytes.")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ScenetagError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error
