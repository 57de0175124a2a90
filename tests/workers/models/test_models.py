"""The real backbones and heads, through the code that serves."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from sklearn.datasets import load_sample_image

from scenetag.pipeline.errors import ScenetagError, ServiceUnavailableError
from scenetag.pipeline.records import InferenceResult, Metadata
from scenetag.pipeline.settings import Settings
from scenetag.pipeline.tags.taxonomy import derive_scene_tags, load_default_mapping
from scenetag.workers.decoding.decode import decode_photo
from scenetag.workers.decoding.inputs import resize_inputs
from scenetag.workers.models.backbones import WRN
from scenetag.workers.models.graphs import Graph
from scenetag.workers.models.inference import InferenceEngine
from scenetag.workers.models.registry import ModelRegistry
from scenetag.workers.models.scenes.activation_map import SceneMaps
from scenetag.workers.models.scenes.directory import SceneModelDirectory
from scenetag.workers.models.scenes.head import SceneHead
from scenetag.workers.runtimes.openvino_runtime import OpenVinoRuntime
from scenetag.workers.runtimes.torch_runtime import TorchRuntime
from tests.support.samples import encode_with_orientation, open_sample

REGISTRY = ModelRegistry(Settings())


def build_request(image, *models):
    sides = REGISTRY.get_input_sides(models)
    return resize_inputs(image, sides), InferenceResult(Metadata(*image.size), frozenset(models))


def derive_object_tags(result):
    return REGISTRY.catalog.derive_tags([result])[0]["object"].tags


def infer_samples(runtime, *models):
    names = ("cat.png", "temple.jpg", "motorcycle.png", "coffee.png")
    photos = [build_request(open_sample(name), *models) for name in names]
    InferenceEngine(Settings(), REGISTRY, runtime).run_models(photos)
    return [result for _, result in photos]


@pytest.mark.parametrize("model", REGISTRY.names)
def test_default_runtime_matches_eager_fp32(model):
    served, reference = infer_samples(None, model), infer_samples(TorchRuntime(Settings(), "cpu"), model)
    if model != "objects":
        cosines = [
            actual.embeddings[model] @ expected.embeddings[model]
            for actual, expected in zip(served, reference, strict=True)
        ]
        assert np.mean(cosines) >= 0.98
        return
    for index in (0, 2):
        actual, expected = served[index].detections[0], reference[index].detections[0]
        assert vars(actual) == pytest.approx(vars(expected), abs=0.05)


def test_first_convolution_cannot_overflow_on_a_processor_without_vnni():
    network = Graph(WRN).build_module(Settings().trunks_dir, int8=True, saturating=True)
    first, second, *_ = (int(layer.levels.abs().max()) for layer in network.modules() if hasattr(layer, "levels"))
    assert 2 * 255 * first < 2**15 < 2 * 255 * second


def test_openvino_fp32_matches_pytorch():
    compiled = infer_samples(OpenVinoRuntime(Settings(precision="fp32")), "scenes")
    for actual, expected in zip(compiled, infer_samples(TorchRuntime(Settings(), "cpu"), "scenes"), strict=True):
        assert actual.embeddings["scenes"] == pytest.approx(expected.embeddings["scenes"], abs=1e-4)


def test_activation_map_peaks_at_the_scene():
    image = Image.new("RGB", (448, 448), "grey")
    image.paste(open_sample("temple.jpg").crop((60, 20, 400, 420)).resize((224, 448)))
    activation_map = SceneMaps(Settings()).compute_activation_map(image, "pagoda")
    assert activation_map.max() == 1
    assert activation_map[:, :3].mean() > 3 * activation_map[:, 4:].mean()


def test_all_eight_orientations_give_the_same_tags_and_upright_boxes():
    files = [
        encode_with_orientation(open_sample("motorcycle.png"), orientation, quality=95) for orientation in range(1, 9)
    ]
    photos = [build_request(decode_photo(file).image, "objects") for file in files]
    InferenceEngine(Settings(), REGISTRY).run_models(photos)
    upright = photos[0][1]
    assert "motorcycle" in derive_object_tags(upright)
    for _, result in photos:
        assert derive_object_tags(result).keys() == derive_object_tags(upright).keys()
        assert vars(result.detections[0]) == pytest.approx(vars(upright.detections[0]), abs=0.02)


def test_batch_too_large_for_the_gpu_is_halved(monkeypatch):
    capacity = 2

    def run_network(pixels):
        if len(pixels) > capacity:
            raise torch.OutOfMemoryError
        return (pixels[:, 0, 0].float(),)

    monkeypatch.setattr(Graph, "build_module", lambda *_, **__: run_network)
    engine = InferenceEngine(Settings(), REGISTRY, TorchRuntime(Settings(), "cpu"))
    photos = [build_request(Image.new("RGB", (8, 8), (red, 1, 0)), "search") for red in range(7)]
    engine.run_models(photos)
    embeddings = np.stack([result.embeddings["search"] for _, result in photos])
    assert embeddings[:, 0] / embeddings[:, 1] == pytest.approx(range(7))
    capacity = 0
    with pytest.raises(ServiceUnavailableError, match="no memory"):
        engine.run_models(photos)


def test_backbone_directory_requires_pinned_weights(tmp_path):
    downloaded, directory = (
        WRN.checkpoint.resolve_directory(Settings().trunks_dir),
        tmp_path / "wide_resnet50_2.racm_in1k",
    )
    directory.mkdir()
    for name in ("config.json", "model.safetensors"):
        (directory / name).symlink_to(downloaded / name)
    assert WRN.checkpoint.resolve_directory(tmp_path) == directory
    (directory / "model.safetensors").unlink()
    (directory / "model.safetensors").write_bytes(b"other weights")
    with pytest.raises(ScenetagError, match="not the file"):
        WRN.checkpoint.resolve_directory(tmp_path)


@pytest.mark.parametrize("models", [("scenes", "search"), ("scenes",)])
def test_non_scene_image_gets_no_scene_tag(models):
    page = Image.new("RGB", (600, 800), "white")
    ImageDraw.Draw(page).multiline_text(
        (40, 40), "Invoice 2041: two hours of work, payable in June\n" * 24, "black", font_size=22
    )
    pictures = [
        open_sample("cat.png"),
        Image.fromarray(load_sample_image("flower.jpg")),
        page,
        Image.new("RGB", (640, 480)),
    ]
    photos = [build_request(picture, *models) for picture in pictures]
    InferenceEngine(Settings(), REGISTRY).run_models(photos)
    head = SceneHead(SceneModelDirectory.load_selected(Settings()))
    scores = np.stack([head.predict_probabilities(result.embeddings) for _, result in photos])
    assert derive_scene_tags(scores, head.categories, load_default_mapping()) == [{}] * len(pictures)
