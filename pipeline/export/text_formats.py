"""CSV and JSON Lines. Each writer returns the number of photos."""

import csv
import json
from collections.abc import Iterable
from datetime import datetime
from typing import TextIO

from scenetag.pipeline.export.rows import SCALAR_COLUMNS, Photo, PhotoStream
from scenetag.pipeline.spreadsheets import escape_formula

# These columns exist even if empty, and keep their positions. Those of other kinds follow them.
_FIXED_TAG_COLUMNS = ("scene_tags", "object_tags", "custom_tags", "groups", "keyword_tags")


def write_jsonl(photos: Iterable[Photo], file: TextIO) -> int:
    count = 0
    for photo in photos:
        file.write(json.dumps(photo, default=datetime.isoformat) + "\n")
        count += 1
    return count


def write_csv(photos: PhotoStream, file: TextIO) -> int:
    tag_columns = dict.fromkeys([*_FIXED_TAG_COLUMNS, *(f"{kind}_tags" for kind in photos.list_tag_kinds())])
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*SCALAR_COLUMNS, *tag_columns])
    count = 0
    for photo in photos:
        names_by_column = {"groups": [group["tag"] for group in photo["groups"]]}
        for tag in photo["tags"]:
            names_by_column.setdefault(f"{tag['kind']}_tags", []).append(tag["tag"])
        cells = [photo[column] for column in SCALAR_COLUMNS]
        cells += ["|".join(names_by_column.get(column, ())) for column in tag_columns]
        writer.writerow(escape_formula(cell) if isinstance(cell, str) else cell for cell in cells)
        count += 1
    return count
