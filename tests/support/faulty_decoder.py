"""A decoder process that crashes or hangs on a JPEG that contains that word. No known file does so to the real one."""

import ctypes
import runpy
import time

import simplejpeg

_decode_jpeg = simplejpeg.decode_jpeg


def decode_jpeg_with_faults(content, **options):
    if b"crash" in content:
        ctypes.string_at(0)
    if b"hang" in content:
        time.sleep(600)
    return _decode_jpeg(content, **options)


if __name__ == "__main__":
    simplejpeg.decode_jpeg = decode_jpeg_with_faults
    runpy.run_module("scenetag.workers.decoding.decoder_process", run_name="__main__")
