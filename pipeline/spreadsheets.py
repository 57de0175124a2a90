"""Keeps text that is written to a CSV file from being evaluated as a spreadsheet formula."""

# Some spreadsheets also accept the full-width forms.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "＝", "＋", "－", "＠")  # noqa: RUF001


def _is_formula(text: str) -> bool:
    return text.lstrip().startswith(_FORMULA_PREFIXES) or text.startswith(("\t", "\r", "\n"))


def escape_formula(text: str) -> str:
    """Prepends an apostrophe, which marks a cell as text, if a spreadsheet would evaluate `text`."""
    return f"'{text}" if _is_formula(text) else text


def unescape_formula(cell: str) -> str:
    return cell.removeprefix("'") if _is_formula(cell[1:]) else cell
