"""Classifies files by name. A name only includes or excludes a file; its content selects the decoder."""

import posixpath
import re

PHOTO_SUFFIXES = frozenset(
    "jpg jpeg jpe jfif mpo heic heif hif avif webp png tif tiff bmp gif "
    "dng cr2 cr3 crw nef nrw arw sr2 srf raf orf rw2 rwl pef srw 3fr iiq erf kdc dcr mrw mef mos "
    # Unsupported photo formats. They are included so that they fail with an error rather than being skipped silently.
    "jxl jp2 x3f".split()
)
_OTHER_SUFFIXES = {
    "video": "mov mp4 m4v avi mkv mts m2ts mpg mpeg 3gp 3g2 wmv webm flv mod lrv lrf insv vob",
    "sidecar": "xmp aae json thm pp3 dop on1 xml gpx lrcat lrprev lrdata",
    "other file": "txt md csv log ini db plist pdf html htm doc docx xls xlsx zip gz tar 7z mp3 m4a wav svg psd ico",
}
_KIND_BY_SUFFIX = {suffix: kind for kind, suffixes in _OTHER_SUFFIXES.items() for suffix in suffixes.split()}
_SYSTEM_FILES = {".ds_store", "thumbs.db", "ehthumbs.db", "desktop.ini", ".picasa.ini", ".nomedia", ".localized"}
_SYSTEM_DIRECTORIES = re.compile(
    r"@eadir|\.@__thumb|\.?@recycle|#recycle|#snapshot|\$recycle\.bin|system volume information|lost\+found"
    r"|\.thumbnails|\.thumbs|\.trash(es|-\d+)?|\.dtrash|\.appledouble|__macosx|\.spotlight-v100|\.fseventsd"
    r"|\.git|.*\.lrdata",
    re.IGNORECASE,
)

# The gallery's cache, wherever it is: another user or a cron job may have a different SCENETAG_CACHE.
_CACHED_THUMBNAIL = re.compile(r"/thumbnails/([0-9a-f]{2})/\1[0-9a-f]{62}\.jpg\Z")

CACHED_THUMBNAIL = "scenetag thumbnail"
SYSTEM_DIRECTORY = "thumbnail or system folder"


def _get_suffix(name: str) -> str:
    return posixpath.splitext(name)[1][1:].lower()


def has_photo_suffix(name: str) -> bool:
    return _get_suffix(name) in PHOTO_SUFFIXES


def is_system_directory(name: str) -> bool:
    return _SYSTEM_DIRECTORIES.fullmatch(name) is not None


def is_cached_thumbnail(uri: str) -> bool:
    return _CACHED_THUMBNAIL.search(uri) is not None


def get_skip_reason(name: str) -> str | None:
    """Returns the kind of a file whose name shows that it is not a photo, or None if its content must be checked."""
    if name.startswith("._") or name.lower() in _SYSTEM_FILES:
        return "system file"
    if name.endswith("_$folder$") or not name:
        return "folder marker"
    return _KIND_BY_SUFFIX.get(_get_suffix(name))
