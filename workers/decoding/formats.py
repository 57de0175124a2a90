"""Detects a file's format from its first bytes. Only the formats in _SIGNATURES reach a decoder."""

import re

SNIFFED_BYTES = 64

_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "GIF": rb"GIF8[79]a",
    "WEBP": rb"RIFF....WEBP",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    # Canon's CR3 and CRW, Fujifilm, Olympus, Panasonic and Minolta. Other RAW files look like TIFF.
    "RAW": rb"....ftypcrx |II\x1a\0\0\0HEAPCCDR|FUJIFILMCCD-RAW|IIR[OS]|MMOR|IIU\0|\0MRM",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb"....ftyp(....)*avi[fs]",
    "HEIF": rb"....ftyp(hei[cxms]|hev[cxms]|msf1|(....)*mif1)",
}
_UNSUPPORTED_SIGNATURES = {
    "the file is empty": rb"\Z",
    "the file holds only zeros; it was probably not copied whole": rb"\0+\Z",
    "the file is a web page or XML, probably an error saved in place of the photo": rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]",
    "the file is a video": rb"....ftyp|RIFF....AVI ",
    "the file is a Git LFS pointer; fetch the photo with `git lfs pull`": rb"version https://git-lfs",
    "JPEG XL is not supported; convert the photo": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000 is not supported; convert the photo": rb"\0\0\0\x0cjP  ",
}


def _find_first_match(patterns: dict[str, bytes], content: bytes) -> str | None:
    header = content[:SNIFFED_BYTES]
    return next((name for name, pattern in patterns.items() if re.match(pattern, header, re.DOTALL)), None)


def detect_format(content: bytes) -> str | None:
    return _find_first_match(_SIGNATURES, content)


def explain_unknown_format(content: bytes) -> str:
    return _find_first_match(_UNSUPPORTED_SIGNATURES, content) or "the file is not in a supported photo format"
