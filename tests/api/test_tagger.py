"""`Tagger`. The tiny model tags a photo with its upright size."""

import io
import itertools
import os
import threading
from dataclasses import asdict, replace

import numpy as np
import pytest
from PIL import Image

from scenetag import InvalidArgumentError, Tagger, UnreadablePhotoError
from scenetag.workers.batch.components import create_decoder_pool
from scenetag.workers.decoding.decode import decode_photo
from scenetag.workers.decoding.normalization import convert_pillow_image
from tests.support.samples import compute_pixel_difference, create_noise_image, encode_image, encode_with_orientation
from tests.support.tagged_library import HOSTILE_NAME

pytest_plugins = ["tests.support.tagged_library"]


@pytest.fixture
def tagger(tiny_components):
    with Tagger(components=tiny_components, batch_size=2, threads=1) as tagger:
        yield tagger


def get_size_label(result):
    return result.error or result.detections[0].label


def test_results_equal_those_stored_by_run(library):
    paths = [library.photos / name for name in ("temple.jpg", HOSTILE_NAME)]
    with Tagger() as tagger:
        results = tagger.tag_photos([paths[0], paths[1].read_bytes()])
    for path, result in zip(paths, results, strict=True):
        stored = library.api.get_photo(path)
        assert stored.tags
        for actual, expected in ((result.tags, stored.tags), (result.groups, stored.groups)):
            assert {(tag.kind, tag.name): tag.score for tag in actual} == pytest.approx(
                {(tag.kind, tag.name): tag.score for tag in expected}, abs=1e-4
            )
        assert [dict(scene) for scene in result.scenes] == [pytest.approx(dict(row), abs=1e-4) for row in stored.scenes]
        assert [asdict(box) for box in result.detections] == [
            pytest.approx(asdict(box), abs=1e-4) for box in stored.detections
        ]
        assert asdict(result.metadata).items() <= dict(stored).items()


def test_each_bad_input_gets_its_own_error_and_the_rest_are_tagged(tagger, tmp_path):
    content = encode_image(create_noise_image(0, (64, 48)))
    (tmp_path / "good.jpg").write_bytes(content)
    os.mkfifo(tmp_path / "pipe.jpg")
    closed_image = Image.new("RGB", (4, 4))
    closed_image.close()
    bad_inputs = [
        (b"", "empty"),
        (tmp_path / "absent.jpg", "No such file"),
        (tmp_path, "not a regular file"),
        (tmp_path / "pipe.jpg", "not a regular file"),
        ("a\0b", "null"),
        (None, "not NoneType"),
        (closed_image, "closed image"),
        (Image.new("RGB", (0, 4)), "no pixels"),
        (Image.open(io.BytesIO(content[:-300])), "truncated"),
    ]
    good_inputs = [tmp_path / "good.jpg", str(tmp_path / "good.jpg"), content, bytearray(content)]
    first, *results = tagger.tag_photos([content, *(photo for photo, _ in bad_inputs), *good_inputs])
    for result, (_, message) in zip(results, bad_inputs, strict=False):
        assert isinstance(result.error, UnreadablePhotoError)
        assert message in str(result.error)
        assert result.tags == []
    assert [get_size_label(result) for result in (first, *results[len(bad_inputs) :])] == ["64x48"] * 5


def test_non_finite_model_output_fails_only_its_photo(tiny_components):
    class FaultyEngine(tiny_components.create_engine):
        def run_models(self, photos):
            super().run_models(photos)
            photos[0][1].embeddings["search"][0] = np.nan

    with Tagger(components=replace(tiny_components, create_engine=FaultyEngine)) as tagger:
        failed, tagged = tagger.tag_photos([Image.new("RGB", (20, 30))] * 2)
    assert "NaN" in str(failed.error)
    assert get_size_label(tagged) == "20x30"


def test_pillow_images_of_every_mode_are_tagged(tagger):
    results = tagger.tag_photos(Image.new(mode, (800, 760)) for mode in Image.MODES)
    assert dict(zip(Image.MODES, map(get_size_label, results), strict=True)) == dict.fromkeys(Image.MODES, "800x760")


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_pillow_image_is_oriented_like_its_file(format_name):
    for orientation in range(1, 9):
        content = encode_with_orientation(create_noise_image(0, (64, 48)), orientation, format_name)
        actual, expected = convert_pillow_image(Image.open(io.BytesIO(content))), decode_photo(content)
        assert actual.metadata == expected.metadata
        assert actual.image.size == (64, 48)
        assert compute_pixel_difference(actual.image, expected.image) < 2


def test_stream_reads_two_batches_ahead_and_lets_the_caller_close_each_image(tagger):
    widths = []

    def generate_images():
        for width in itertools.count(20):
            widths.append(width)
            with Image.open(io.BytesIO(encode_image(Image.new("RGB", (width, 30))))) as image:
                yield image

    for index, result in enumerate(itertools.islice(tagger.stream_results(generate_images()), 20)):
        assert get_size_label(result) == f"{20 + index}x30"
        assert len(widths) - index <= 2 * tagger.settings.batch_size


def test_next_batch_is_decoded_during_inference(tiny_components):
    inference_started, second_photo_decoded = threading.Event(), threading.Event()
    first, second = (encode_image(Image.new("RGB", (width, 30))) for width in (20, 21))

    def create_decoders(settings):
        pool = create_decoder_pool(settings)
        decode = pool.decode

        def decode_during_inference(content, sides):
            assert content == first or inference_started.wait(60)
            decoded = decode(content, sides)
            if content == second:
                second_photo_decoded.set()
            return decoded

        pool.decode = decode_during_inference
        return pool

    class BlockingEngine(tiny_components.create_engine):
        def run_models(self, photos):
            inference_started.set()
            assert second_photo_decoded.wait(60)
            super().run_models(photos)

    components = replace(tiny_components, create_engine=BlockingEngine, create_decoders=create_decoders)
    with Tagger(components=components, batch_size=1, threads=1) as tagger:
        assert [get_size_label(result) for result in tagger.tag_photos([first, second])] == ["20x30", "21x30"]


def test_models_embeddings_and_progress_are_selected_by_arguments(tiny_components):
    events, image = [], Image.new("RGB", (20, 30))
    with Tagger(models=["search"], components=tiny_components, on_progress=events.append, batch_size=2) as tagger:
        result, *_ = tagger.tag_photos([image] * 3, embeddings=True)
        assert [(event.completed, event.total) for event in events] == [(0, 3), (2, 3), (3, 3), (3, 3)]
        assert tagger.tag_photos([image])[0].embeddings == {}
    assert (result.detections, result.embeddings.keys()) == ([], {"search"})


def test_invalid_arguments_are_refused(tagger):
    with pytest.raises(InvalidArgumentError, match="scenes,objects,search"):
        Tagger(models=["faces"])
    with pytest.raises(InvalidArgumentError, match="in a list"):
        tagger.tag_photos("photo.jpg")
    tagger.close()
    with pytest.raises(InvalidArgumentError, match="closed"):
        tagger.tag_photos([b""])
