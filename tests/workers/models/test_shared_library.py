"""The shipped models against COCO's labels, on part of the everyday photos in ../shared."""

import json
from collections import defaultdict
from pathlib import Path

from tests.support.samples import SHARED, needs_shared


@needs_shared
def test_object_tags_agree_with_cocos_labels(embedded):
    coco = json.loads((SHARED / "photos/library.json").read_text())
    classes = {category["id"]: category["name"] for category in coco["categories"]}
    images = {image["id"]: image for image in coco["images"]}
    present, large = defaultdict(set), defaultdict(set)
    for annotation in coco["annotations"]:
        image = images[annotation["image_id"]]
        present[image["file_name"]].add(classes[annotation["category_id"]])
        if annotation["area"] > 0.02 * image["width"] * image["height"]:
            large[image["file_name"]].add(classes[annotation["category_id"]])
    assert embedded.json("run", SHARED / "photos/library", "--models", "objects")["tagged"] == len(images)

    tags = {(Path(row["uri"]).name, row["tag"]) for row in embedded.sql("select uri, tag from tags")}
    expected = {(name, label) for name, labels in large.items() for label in labels}
    assert sum(tag in present[name] for name, tag in tags) / len(tags) >= 0.85
    assert len(tags & expected) / len(expected) >= 0.7
    votes = {row["votes"] for row in embedded.sql("select distinct votes from detections")}
    assert votes >= {2, 3, 4, 5, 6, 7}
    dogs = [name for name, tag in tags if tag == "dog"]
    assert sum("dog" in present[name] for name in dogs) > len(dogs) / 2
