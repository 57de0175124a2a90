import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import normalize

from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.records import Detection
from scenetag.pipeline.settings import Settings
from scenetag.workers.models.backbones import DETR_RESNET
from scenetag.workers.models.scenes.directory import SceneModelDirectory
from scenetag.workers.models.scenes.head import SceneHead
from scenetag.workers.training.features import FeatureCache
from scenetag.workers.training.metrics import compute_calibration_error
from scenetag.workers.training.objects.box_evaluation import BoxEvaluation
from scenetag.workers.training.objects.datasets import Box, ObjectPhoto, ObjectSet, read_object_set
from scenetag.workers.training.objects.detr_teacher import DetrTeacher
from scenetag.workers.training.scenes import fine_tuning
from scenetag.workers.training.scenes.datasets import read_scene_photos
from scenetag.workers.training.scenes.fitting import UNLABELED, fit_scene_head
from scenetag.workers.training.scenes.prompts import NOT_SCENES, compute_prompt_weights, hash_prompts
from tests.support.samples import encode_image, open_sample, read_sample, write_files

SCENES = (("pagoda", "temple.jpg"), ("coffee_shop", "coffee.png"))


def write_collages(directory, count, seed):
    """Writes a COCO dataset in which the cat or the coffee is at a random position on a plain background."""
    rng = np.random.default_rng(seed)
    coco = {"images": [], "annotations": [], "categories": [{"id": 0, "name": "tabby"}, {"id": 1, "name": "espresso"}]}
    for index in range(count):
        x, y, side = (int(value) for value in rng.integers([0, 0, 90], [100, 100, 150]))
        image = Image.new("RGB", (256, 256), "grey")
        image.paste(open_sample(["cat.png", "coffee.png"][index % 2]).resize((side, side)), (x, y))
        write_files(directory, {f"images/{index}.jpg": encode_image(image)})
        coco["images"].append({"id": index, "file_name": f"{index}.jpg", "width": 256, "height": 256})
        coco["annotations"].append({"image_id": index, "category_id": index % 2, "bbox": [x, y, side, side]})
    (directory / "annotations.json").write_text(json.dumps(coco))


def test_detector_trained_on_new_classes_detects_them_in_held_out_photos(external):
    write_collages(external.directory / "training", 14, seed=1)
    write_collages(external.directory / "measuring", 4, seed=2)
    external("train", "objects", "training", "--members", "2", "--epochs", "70", "--mirror", "--out", "mine")
    external.environment["SCENETAG_OBJECTS_MODEL"] = "mine"
    report = external.json("eval", "objects", "measuring")
    assert {row["class"] for row in report["classes"]} == {"tabby", "espresso"}
    assert report["map"] >= 75
    assert {"one member", "no fine stride", "plain NMS, no merge"} < {row["with"] for row in report["ablations"]}
    assert external.json("run", "measuring", "--models", "objects", SCENETAG_OBJECTS_MODEL="")["tagged"] == 4
    assert external.json("backfill")[0]["newly_tagged"] == 4
    assert {row["label"] for row in external.sql("select label from detections")} == {"tabby", "espresso"}


def test_backfill_applies_fine_tuned_backbone_and_head(external):
    for category, name in SCENES:
        image = open_sample(name)
        crops = [image.crop((8 * step, 4 * step, image.width - 40, image.height)) for step in range(11)]
        write_files(external.directory, {f"set/{category}/{step}.jpg": encode_image(crops[step]) for step in range(10)})
        write_files(external.directory, {f"library/{category}.jpg": encode_image(crops[10])})
    external("run", "library", "--models", "scenes")
    external("train", "scenes", "set", "--trunk", "resnet18.a1_in1k", "--fine-tune", "--epochs", "1", "--out", "mine")
    assert external.json("backfill", SCENETAG_SCENES_MODEL="mine")[0]["newly_tagged"] == 2
    assert external.sql("select distinct vector_dims(embedding) as size from embeddings") == [{"size": 512}]
    coffee, temple = external.sql("select category from scenes where rank = 1 order by uri")
    assert (coffee["category"], temple["category"]) == ("coffee_shop", "pagoda")


def test_interrupted_fine_tuning_resumes_to_identical_weights(tmp_path, monkeypatch):
    files = {f"{category}/{n}.jpg": encode_image(open_sample(name)) for category, name in SCENES for n in range(3)}
    photos = read_scene_photos(write_files(tmp_path / "set", files))
    monkeypatch.setattr(fine_tuning, "calibrate_ranges", lambda *_: None)
    monkeypatch.setattr(fine_tuning, "STEPS_BETWEEN_CHECKPOINTS", 2)
    start = fine_tuning.download_imagenet_backbone(FeatureCache(Settings()), "resnet18.a1_in1k", tmp_path / "start", [])

    def run_fine_tuning(name, *, stop_after=None):
        steps = []

        def track_steps(step_indices, title):
            for index in step_indices:
                if len(steps) == stop_after:
                    raise KeyboardInterrupt
                steps.append(index)
                yield index

        monkeypatch.setattr(fine_tuning, "track_progress", track_steps)
        cache = FeatureCache(Settings(cache=tmp_path / name, batch_size=3, device="cpu"))
        return fine_tuning.train_backbone(cache, start, photos, tmp_path / name, epochs=2, seed=0).version, steps

    uninterrupted, _ = run_fine_tuning("unbroken")
    with pytest.raises(KeyboardInterrupt):
        run_fine_tuning("stopped", stop_after=3)
    assert run_fine_tuning("stopped") == (uninterrupted, [2, 3])
    assert uninterrupted != start.version


def test_calibration_error_is_gap_between_score_and_accuracy():
    correct = np.array([1, 1, 1, 0, 1, 0, 0, 0])
    assert compute_calibration_error(np.repeat([0.75, 0.25], 4), correct) == 0
    assert compute_calibration_error(np.repeat([1.0, 0.0], 4), correct) == 0.25


def test_eval_scenes_takes_labels_from_directory_names(external):
    write_files(
        external.directory,
        {"set/pagoda/a.jpg": read_sample("temple.jpg"), "set/desert-sand/b.png": read_sample("cat.png")},
    )
    default, scenes_only = external.json("eval", "scenes", "set")
    assert (default["models"], default["photos"], default["top5"]) == ("scenes,search", 2, 50)
    assert scenes_only["models"] == "scenes"


@pytest.mark.parametrize("labeled", [True, False])
def test_distilled_scene_head_predicts_teacher_classes(labeled):
    torch.manual_seed(0)
    text, labels = normalize(torch.randn(12, 32)), torch.arange(400) % 12
    siglip = normalize(text[labels] + 0.1 * torch.randn(400, 32))
    wrn = normalize(siglip @ torch.randn(32, 64) + 0.3 * torch.randn(400, 64))
    training_labels = labels[:300] if labeled else torch.full([300], UNLABELED)
    unseen = torch.ones(300, dtype=bool)
    weights, voting = fit_scene_head(
        wrn[:300], siglip[:300], 100 * text, training_labels, unseen, categories=12, seed=0
    )
    predictions = (wrn[300:].numpy() @ weights["scenes.weight"].T + weights["scenes.bias"]).argmax(axis=1)
    assert (predictions == labels[300:].numpy()).mean() > 0.9
    assert voting["votes"]["alone"]["scenes"] > 0
    assert voting["votes"]["joined"]["search"] > 0


def test_tempering_reduces_calibration_error_and_head_without_it_loads(tmp_path):
    torch.manual_seed(0)
    text = normalize(torch.randn(12, 32))
    siglip = normalize(text[torch.arange(3000) % 12] * torch.rand(3000, 1) + 0.1 * torch.randn(3000, 32))
    logits = 15 * siglip @ text.T
    # Regardless of the logits' margin, the label is the top prediction for 60% of the photos.
    labels = logits.topk(2).indices[range(3000), (torch.rand(3000) > 0.6).long()]
    wrn, unseen = normalize(torch.rand(3000, 8)), torch.ones(3000, dtype=bool)
    weights, voting = fit_scene_head(wrn, siglip, 15 * text, labels, unseen, categories=12, seed=0)

    def measure_calibration_error(description):
        head = SceneHead(SceneModelDirectory.write(tmp_path, {"categories": [*range(12)], **description}, weights))
        scores = head.predict_probabilities({"scenes": wrn.numpy() ** 2, "search": siglip.numpy()})
        return compute_calibration_error(scores.max(axis=1), scores.argmax(axis=1) == labels.numpy())

    assert measure_calibration_error(voting) < 0.7 * measure_calibration_error({"votes": voting["votes"]})


def test_shipped_prompt_weights_match_recomputed_weights(tmp_path):
    directory = SceneModelDirectory.load_selected(Settings())
    rows = [directory.description["categories"].index(name) for name in ("beach", "desert/sand")]
    computed = compute_prompt_weights(FeatureCache(Settings(cache=tmp_path)), ["beach", "desert/sand"])
    assert computed.numpy() == pytest.approx(directory.load_weights()["search.weight"][rows], abs=0.1)
    assert directory.description["prompts"] == hash_prompts([*directory.description["categories"], *NOT_SCENES])


def test_detr_labels_photo_from_cached_features(tmp_path):
    cache = FeatureCache(Settings())
    photo = write_files(tmp_path, {"cat.png": read_sample("cat.png")}) / "cat.png"
    (boxes,) = DetrTeacher(cache).label_photos(cache.extract_features(DETR_RESNET, 384, [photo]))
    # DETR gives this close-up one box or two, depending on the processor's int8 arithmetic.
    assert {box.label for box in boxes if not box.ignored} == {"cat"}
    assert max(box.area for box in boxes if not box.ignored) > 0.5


def test_places365_layout_with_limit_samples_every_directory(tmp_path):
    write_files(
        tmp_path, {f"{directory}/{n}.jpg": b"" for directory in ("d/desert/sand", "beach", "misc") for n in range(4)}
    )
    assert sorted(photo.category for photo in read_scene_photos(tmp_path, limit=3)) == ["", "beach", "desert/sand"]


def test_voc_class_names_are_mapped_to_coco(tmp_path):
    annotation = """<annotation><size><width>200</width><height>100</height></size><object><name>sofa</name>
        <difficult>1</difficult><bndbox><xmin>1</xmin><ymin>51</ymin><xmax>100</xmax><ymax>100</ymax></bndbox>
        </object></annotation>"""
    write_files(tmp_path, {"Annotations/1.xml": annotation.encode(), "JPEGImages/1.jpg": b""})
    assert read_object_set(tmp_path).photos[0].boxes == [Box("couch", (0, 0.5, 0.5, 1), ignored=True)]


def test_coco_class_names_are_normalized_and_nan_box_is_rejected(tmp_path):
    def read_boxes(x):
        coco = {
            "images": [{"id": 1, "file_name": "a.jpg", "width": 10, "height": 10}],
            "annotations": [{"image_id": 1, "category_id": 1, "bbox": [x, 0, 5, 5]}],
            "categories": [{"id": 1, "name": " cre\u0300me\xa0pie"}],
        }
        write_files(tmp_path, {"annotations.json": json.dumps(coco).encode("utf-8-sig"), "a.jpg": b""})
        return read_object_set(tmp_path).photos[0].boxes

    assert read_boxes("5") == [Box("crème pie", (0.5, 0, 1, 0.5))]
    with pytest.raises(ScenetagError, match=r"annotations\.json .* non-finite value"):
        read_boxes(float("nan"))


def test_difficult_box_is_ignored_but_detection_inside_it_is_false_positive():
    plain, difficult, inside = (0, 0, 0.4, 0.4), (0.5, 0.5, 1, 1), (0.5, 0.5, 0.6, 0.6)
    dataset = ObjectSet("", ["dog"], [ObjectPhoto(None, [Box("dog", plain), Box("dog", difficult, ignored=True)])])

    def compute_precision(*boxes):
        detections = [Detection("dog", 1 / rank, 7, *box) for rank, box in enumerate(boxes, start=1)]
        return round(100 * BoxEvaluation(dataset, ["dog"], [detections]).mean_precision)

    assert [
        compute_precision(plain),
        compute_precision(difficult, plain),
        compute_precision(inside, plain),
        compute_precision(difficult),
    ] == [
        100,
        100,
        50,
        0,
    ]
