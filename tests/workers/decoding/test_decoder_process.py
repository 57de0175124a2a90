"""Limits, crashes and hangs, in the processes that decode for a worker."""

import contextlib
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest

from scenetag.pipeline.errors import UnreadablePhotoError
from scenetag.workers.decoding.decoder_process import DecoderPool
from tests.support.samples import SHARED, create_noise_image, encode_image, needs_shared

VALID_JPEG = encode_image(create_noise_image(0))

# No known file crashes or hangs the decoders, so this code injects both faults.
FAULT_INJECTION_CODE = """
import ctypes, time, simplejpeg
real = simplejpeg.decode_jpeg
def decode_jpeg(content, **options):
    if b"crash" in content: ctypes.string_at(0)
    if b"hang" in content: time.sleep(600)
    return real(content, **options)
simplejpeg.decode_jpeg = decode_jpeg
"""


@pytest.fixture
def make_pool(tmp_path, monkeypatch):
    """A factory of decoder pools whose processes run `code` at startup."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with contextlib.ExitStack() as stack:

        def create_pool(code, count=1, timeout_seconds=300):
            (tmp_path / "sitecustomize.py").write_text(code)
            return stack.enter_context(contextlib.closing(DecoderPool(count, timeout_seconds=timeout_seconds)))

        yield create_pool


def build_memory_limit_code(megabytes):
    return f"import resource; resource.setrlimit(resource.RLIMIT_DATA, ({megabytes}_000_000,) * 2)"


def build_black_png(width, height, rows):
    def build_chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    compressor, row = zlib.compressobj(1), bytes(1 + 3 * width)
    pixels = b"".join(compressor.compress(row) for _ in range(rows)) + compressor.flush()
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n" + build_chunk(b"IHDR", header) + build_chunk(b"IDAT", pixels) + build_chunk(b"IEND", b"")
    )


@pytest.mark.parametrize(("trigger", "reason"), [(b"crash", "crashed the decoder"), (b"hang", "took over 2 seconds")])
def test_decoder_crash_or_hang_fails_only_that_photo(make_pool, trigger, reason):
    pool = make_pool(FAULT_INJECTION_CODE, timeout_seconds=2)
    with pytest.raises(UnreadablePhotoError, match=reason):
        pool.decode(VALID_JPEG + trigger, [8])
    assert pool.decode(VALID_JPEG, [8])[1][8].shape == (8, 8, 3)


def test_photo_over_pixel_limit_is_rejected_before_decoding(make_pool):
    pool = make_pool(build_memory_limit_code(400))
    huge_jpeg = VALID_JPEG.replace(struct.pack(">BHH", 8, 48, 64), struct.pack(">BHH", 8, 60_000, 60_000), 1)
    huge_gif = (
        b"GIF89a" + struct.pack("<HH", 60_000, 60_000) + encode_image(create_noise_image(0), "GIF", disposal=2)[10:]
    )
    for file in (build_black_png(20_000, 15_001, rows=1), build_black_png(250_000_000, 1, rows=0), huge_jpeg, huge_gif):
        with pytest.raises(UnreadablePhotoError, match="over the limit of 300 MP"):
            pool.decode(file, [8])


@needs_shared
@pytest.mark.parametrize("has_preview", [True, False])
def test_200_mp_photo_decodes_within_memory_limit(make_pool, has_preview):
    file = (SHARED / "photos/formats/samsung-200mp.heic").read_bytes()
    metadata, _ = make_pool(build_memory_limit_code(1400)).decode(
        file if has_preview else file.replace(b"thmb", b"none"), [384]
    )
    assert (metadata.width, metadata.height) == (12_240, 16_320)


def test_concurrent_maximum_size_photos_use_memory_of_one(make_pool):
    pool, largest = make_pool("", count=3), build_black_png(20_000, 15_000, rows=15_000)
    peak_bytes = 0
    with ThreadPoolExecutor(3) as executor:
        futures = [executor.submit(pool.decode, largest, [8]) for _ in range(3)]
        children = psutil.Process().children
        while wait(futures, timeout=0.1).not_done:
            sizes = [child.memory_info().rss for child in children() if DecoderPool.__module__ in child.cmdline()]
            peak_bytes = max(peak_bytes, sum(sizes))
    assert [future.result()[0].width for future in futures] == [20_000] * 3
    assert 1e9 < peak_bytes < 2e9
