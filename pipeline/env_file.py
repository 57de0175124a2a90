"""Settings from a `.env` file."""

import io
import os
import re
from pathlib import Path

from dotenv.parser import parse_stream

from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.setting_names import validate_setting_names
from scenetag.pipeline.text_files import read_text

# The file may be shared with other programs, whose lines are ignored.
_SETTING_NAME = re.compile(r"(SCENETAG|AWS|HF)_\w+", re.IGNORECASE)
_ASSIGNMENT_ON_LATER_LINE = re.compile(rf"\n[ \t]*(?:export[ \t]+)?({_SETTING_NAME.pattern})[ \t]*=", re.IGNORECASE)


def load_env_file(path: Path) -> None:
    """Loads the settings into `os.environ`, for boto3 and child processes too. Existing variables take precedence."""
    if not path.is_file():
        return
    settings, other_variables = {}, {}
    for binding in parse_stream(io.StringIO(read_text(path), newline=None)):
        text, name = binding.original.string, binding.key or ""
        # The parser lets a quoted value span lines, also in another program's variable.
        if swallowed := _ASSIGNMENT_ON_LATER_LINE.search(text.lstrip()):
            line = binding.original.line + text.removesuffix(text.lstrip()).count("\n")
            raise ScenetagError(f"{path}, line {line}: close the quote, which now includes the line of {swallowed[1]}.")
        if _SETTING_NAME.fullmatch(name) and binding.value is not None and binding.value.isprintable():
            settings[name.upper()] = binding.value
        elif (binding.error or name) and (name_match := _SETTING_NAME.search(text.partition("=")[0])):
            line = binding.original.line + text.count("\n", 0, name_match.start())
            raise ScenetagError(
                f"{path}, line {line}: write {name_match[0]}=value, on one line and with nothing before it."
            )
        elif name:
            other_variables[name] = binding.value or ""
    from scenetag.pipeline.settings import Settings  # pydantic is slow to import.

    try:
        validate_setting_names(settings | other_variables, Settings.model_fields)
    except ScenetagError as error:
        raise ScenetagError(f"{path}: {error}") from error
    for name, value in settings.items():
        if value:  # Templates leave unused settings empty, and boto3 would treat an empty value as set.
            os.environ.setdefault(name, os.fsdecode(value.encode()))  # UTF-8 bytes, whatever the locale.
