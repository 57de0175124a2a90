"""A model that only this file knows is stored, queried and exported."""

import csv
import io

import pyarrow.parquet
import pytest
from PIL import Image
from sqlalchemy import text
from torch import nn

from scenetag import Library, Tagger
from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.settings import Settings
from scenetag.pipeline.tags.derivations import Derivation, DerivedTags
from scenetag.workers.batch.components import Components
from scenetag.workers.models.backbones import Backbone
from scenetag.workers.models.checkpoints import WEIGHTS_FILE, LocalWeights, compute_file_sha256
from scenetag.workers.models.graphs import Graph
from scenetag.workers.models.inference import InferenceEngine
from scenetag.workers.models.registry import ModelRegistry
from scenetag.workers.models.scenes.directory import SceneModelDirectory
from scenetag.workers.models.spec import ModelSpec
from scenetag.workers.runtimes.torch_runtime import TorchRuntime
from tests.support.samples import encode_image, write_files
from tests.support.tiny_model import TINY_COMPONENTS, InProcessDecoders

CHANNELS = ("red", "green", "blue")


class MeanColor(nn.Module):
    def __init__(self, directory, backbone):
        super().__init__()

    def forward(self, pixels):
        return (pixels.mean(dim=(2, 3)),)


def derive_colors(batch, configuration):
    vectors = [outputs.embeddings["palette"] for outputs in batch]
    return [DerivedTags({CHANNELS[vector.argmax()]: float(vector.max())}, {"colorful": 1.0}) for vector in vectors]


@pytest.fixture
def palette_spec(tmp_path):
    directory = write_files(tmp_path / "weights", {WEIGHTS_FILE: b""})
    weights = LocalWeights(directory, compute_file_sha256(directory / WEIGHTS_FILE))
    backbone = Backbone("mean-color", weights, (0, 0, 0), (1, 1, 1), f"{__name__}:MeanColor")
    derivation = Derivation(
        name="colors", version="1", kind="color", derive=derive_colors, required_models=("palette",)
    )
    return ModelSpec(name="palette", version=backbone.version, graph=Graph(backbone, (8,)), derivations=(derivation,))


def test_extra_model_is_stored_queried_and_exported(palette_spec, database_url, tmp_path):
    components = Components(
        create_registry=lambda settings: ModelRegistry(settings, [palette_spec]),
        create_engine=lambda settings, registry: InferenceEngine(settings, registry, TorchRuntime(settings, "cpu")),
        create_decoders=InProcessDecoders,
    )
    files = {f"{color}.jpg": encode_image(Image.new("RGB", (32, 32), color)) for color in ("red", "blue")}
    photos = write_files(tmp_path / "photos", files)
    with Library(database_url=database_url, components=components) as library:
        library.tag_source(photos, models=["palette"])
        with library.get_database().open_transaction() as connection:
            stored = connection.execute(text("SELECT uri, kind, tag FROM tags ORDER BY uri")).all()
        assert stored == [(f"{photos}/blue.jpg", "color", "blue"), (f"{photos}/red.jpg", "color", "red")]
        assert [result.uri for result in library.search_photos(tags=["red"])] == [f"{photos}/red.jpg"]
        assert len(library.search_photos(tags=["colorful"])) == 2
        assert library.get_status().sources[0].by_model == {"palette": {"done": 2, "pending": 0, "failed": 0}}
        assert any(str(tmp_path / "weights") in check.message for check in library.run_checks())

        library.export_photos(csv_file := io.StringIO(), tags=["red"])
        (row,) = csv.DictReader(io.StringIO(csv_file.getvalue()))
        assert (row["color_tags"], row["groups"], row["scene_tags"]) == ("red", "colorful", "")
        library.export_photos(tmp_path / "sidecars", format="xmp")
        assert "Colors|red" in (tmp_path / "sidecars/red.jpg.xmp").read_text()
        library.export_photos(tmp_path / "red.parquet", embeddings=True, tags=["red"])
        (row,) = pyarrow.parquet.read_table(tmp_path / "red.parquet").to_pylist()
        assert row["palette_embedding"] == pytest.approx([1, 0, 0], abs=0.02)
        assert row["palette_version"] == palette_spec.version

    with Tagger(models=["palette"], components=components) as tagger:
        (result,) = tagger.tag_photos([photos / "red.jpg"])
    assert [(tag.kind, tag.name) for tag in result.tags] == [("color", "red")]

    write_files(photos, {"green.jpg": encode_image(Image.new("RGB", (32, 32), "green"))})
    with Library(database_url=database_url, components=TINY_COMPONENTS) as library_without_model:
        with pytest.raises(ScenetagError, match="requires the model palette"):
            library_without_model.tag_source(photos)
        assert library_without_model.tag_source(photos, models=["objects"]).tagged == 3


def test_registry_rejects_duplicate_name(palette_spec):
    with pytest.raises(ScenetagError, match="name 'palette'"):
        ModelRegistry(Settings(), [palette_spec, palette_spec])


def test_scene_directory_without_tempering_is_converted_and_keeps_its_version(tmp_path):
    """Release 0.1.0 wrote no `tempering`. The expected version is the one that release 0.2.0 computes."""
    description = {"votes": {"alone": {"scenes": 1}}, "categories": ["beach"]}
    directory = SceneModelDirectory.write(tmp_path, description, {"scenes.bias": [0.0]})
    assert directory.description["tempering"] == {"alone": [0, 0]}
    assert directory.version == "scenes-head-06293297b323"
