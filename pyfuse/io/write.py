"""Write results: whole or not at all, marked as pyfuse's, and never over a user's own file."""

import io
import os
import secrets
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image
from PIL.ExifTags import IFD, Base

from pyfuse.errors import InputError
from pyfuse.io.formats import pillow_limit
from pyfuse.io.metadata import SOFTWARE, Metadata, Tags

TIFF_SUFFIXES = (".tif", ".tiff")

_JPEG = {"format": "JPEG", "quality": 95, "subsampling": 0}
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    ".png": {"format": "PNG", "compress_level": 1, "compress_type": zlib.Z_RLE},  # photographs have few long matches
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    **{suffix: {} for suffix in TIFF_SUFFIXES},
    ".webp": {"format": "WEBP", "lossless": True, "method": 0},
    ".bmp": {"format": "BMP"},
}
_LONGEST_SIDE = {".jpg": 65500, ".jpeg": 65500, ".webp": 16383}
_LARGEST_TIFF = 2**32 - 2**24  # bytes of pixels that 32-bit offsets reach, with room for the tags
_STRIP_BYTES = 2**18
_EXIF_PREFIX = len(b"Exif\0\0")
_PNG_HEADER = 33  # the signature and the IHDR chunk


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a hidden path beside `path`, with the same suffix. What is written there then replaces `path`.

    Missing folders are created. On any exception, Ctrl-C included, `path` stays as it was.

    >>> from pathlib import Path
    >>> from pyfuse.io import atomic_path
    >>> with atomic_path("notes/a.txt") as temporary:
    ...     temporary.write_text("whole"), Path("notes/a.txt").exists()
    (5, False)
    >>> Path("notes/a.txt").read_text()
    'whole'
    """
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    # Not mkstemp: its files are private to the owner, whatever the umask.
    temporary = target.with_name(f".pyfuse-{secrets.token_hex(8)}{target.suffix}")
    try:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary)):
            raise OSError(error.errno, error.strerror, str(target)) from error  # the name the user knows
        raise
    finally:
        temporary.unlink(missing_ok=True)


class OutputGuard:
    """Decides, before any work is done, whether a job may write to a path.

    None of the `inputs` may be replaced, under any name or link. Nor may a file that pyfuse did not write, unless
    `overwrite` is set.

    >>> from pathlib import Path
    >>> from pyfuse.io import OutputGuard
    >>> Path("vi.png").touch()
    >>> OutputGuard([Path("vi.png")], overwrite=True).claim(Path("vi.png"))
    Traceback (most recent call last):
    pyfuse.errors.InputError: vi.png: would replace the input vi.png
    """

    def __init__(self, inputs: Iterable[Path] = (), *, overwrite: bool = False) -> None:
        self._inputs = {_identity(path): path for path in inputs if path.exists()}
        self._overwrite = overwrite
        self._claimed: set[str] = set()

    def claim(self, path: Path) -> None:
        """Reserves `path` for one picture, or raises InputError.

        >>> from pathlib import Path
        >>> from pyfuse.io import OutputGuard
        >>> guard = OutputGuard()
        >>> guard.claim(Path("a.png"))
        >>> guard.claim(Path("a.png"))
        Traceback (most recent call last):
        pyfuse.errors.InputError: a.png: is already the output of another pair
        """
        place = Path(os.path.realpath(path))  # new/../a.png is a.png as soon as new/ is made
        if place.is_dir():
            raise InputError(f"is a folder; name the picture to write, such as {path / 'fused.png'}", subject=path)
        check_format(path)
        self._check_replaceable(path, lambda place: result_mark(place) is not None)
        key = str(place).casefold()  # many disks ignore case
        if key in self._claimed:
            raise InputError("is already the output of another pair", subject=path)
        self._claimed.add(key)

    def check(self, path: Path, opening: str) -> None:
        """Raises InputError unless a document may be written to `path`. One that starts with `opening` is pyfuse's.

        >>> from pathlib import Path
        >>> from pyfuse.io import OutputGuard
        >>> Path("mine.md").touch()
        >>> OutputGuard().check(Path("mine.md"), opening="# Results")
        Traceback (most recent call last):
        pyfuse.errors.InputError: mine.md: exists and is not a pyfuse result; overwrite=True replaces it
        """
        if path.is_dir():
            raise InputError("is a folder", subject=path)
        self._check_replaceable(path, lambda place: _opens_with(place, opening.encode()))

    def _check_replaceable(self, path: Path, is_result: Callable[[Path], bool]) -> None:
        if not (place := Path(os.path.realpath(path))).exists():
            return
        if source := self._inputs.get(_identity(place)):
            raise InputError(f"would replace the input {source}", subject=path)
        if not (self._overwrite or is_result(place)):
            raise InputError("exists and is not a pyfuse result", subject=path, remedy="{overwrite:True} replaces it")


def write_image(
    path: str | os.PathLike[str], pixels: np.ndarray, metadata: Metadata | None = None, fingerprint: str | None = None
) -> None:
    """Writes uint8 or uint16 (H, W) or (H, W, 3) pixels atomically, in the format that the suffix names.

    The formats are PNG, JPEG, TIFF, WebP and BMP; only PNG and TIFF hold 16 bits. `metadata` is a picture's
    `metadata()`, whose tags carry over. `fingerprint` is stored in the EXIF, by which a resumed run knows its results.

    >>> import numpy as np
    >>> from pyfuse.io import load_visible, write_image
    >>> write_image("deep.png", np.array([[1, 60000]], np.uint16))
    >>> load_visible("deep.png").pixels.tolist()
    [[1, 60000]]
    """
    height, width = pixels.shape[:2]
    suffix = check_format(Path(path), 8 * pixels.itemsize)
    too_long = max(width, height) > _LONGEST_SIDE.get(suffix, 2**31)
    if too_long or (suffix in TIFF_SUFFIXES and pixels.nbytes > _LARGEST_TIFF):
        raise InputError(f"this format cannot hold {width}x{height} pixels; PNG can", subject=path)
    metadata = metadata or Metadata()
    exif = metadata.to_exif(width, height, fingerprint)
    with atomic_path(path) as temporary:
        if suffix in TIFF_SUFFIXES:
            _write_tiff(temporary, pixels, exif, metadata.geotiff)
        elif pixels.itemsize == 2:
            _write_deep_png(temporary, pixels, exif)
        else:
            encoded = io.BytesIO()  # given a file, Pillow does not notice that a full disk cut its last write short
            Image.fromarray(pixels).save(encoded, exif=exif.tobytes(), **_SAVE_OPTIONS[suffix])
            temporary.write_bytes(encoded.getbuffer())


def check_format(path: Path, depth: int = 8) -> str:
    """The suffix in lower case, if it names a format that holds `depth` bits."""
    suffix = path.suffix.lower()
    if suffix not in _SAVE_OPTIONS:
        raise InputError(f"the output's name must end in one of {', '.join(_SAVE_OPTIONS)}", subject=path)
    if depth > 8 and suffix not in (".png", *TIFF_SUFFIXES):
        raise InputError(f"only PNG and TIFF hold {depth} bits", subject=path)
    return suffix


def result_mark(path: Path) -> str | None:
    """None unless pyfuse wrote this picture; else the fingerprint that it was given, or "". Reads only the header."""
    # Whatever Pillow cannot read, pyfuse did not write.
    with suppress(Exception), pillow_limit(np.inf), Image.open(path) as image:
        if image.format == "TIFF" or "exif" in image.info:  # in search of more, Pillow would decode a PNG
            exif = image.getexif()
            if exif.get(Base.Software) == SOFTWARE:
                return exif.get_ifd(IFD.Exif).get(Base.ImageUniqueID, "")
    return None


def _identity(path: Path) -> tuple[int, int]:
    """Equal for every name of one file, symbolic and hard links included."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _opens_with(path: Path, opening: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(opening)) == opening


def _write_deep_png(path: Path, pixels: np.ndarray, exif: Image.Exif) -> None:
    """Pillow cannot write 16-bit colour, and imagecodecs no EXIF."""
    encoded = memoryview(imagecodecs.png_encode(np.ascontiguousarray(pixels), level=1, strategy=zlib.Z_RLE))
    tags = exif.tobytes()[_EXIF_PREFIX:]
    chunk = struct.pack(">I", len(tags)) + b"eXIf" + tags + struct.pack(">I", zlib.crc32(b"eXIf" + tags))
    with path.open("wb") as file:
        file.writelines([encoded[:_PNG_HEADER], chunk, encoded[_PNG_HEADER:]])


def _write_tiff(path: Path, pixels: np.ndarray, exif: Image.Exif, geotiff: Tags) -> None:
    """EXIF is itself a TIFF, to which only the pixels are added. tifffile cannot write its GPS directory."""
    height, width, channels = np.atleast_3d(pixels).shape
    rows = 1 + _STRIP_BYTES // pixels[0].nbytes
    strips = [pixels[top : top + rows] for top in range(0, height, rows)]
    exif.update(geotiff)
    exif.update(
        {
            Base.ImageWidth: width,
            Base.ImageLength: height,
            Base.BitsPerSample: (8 * pixels.itemsize,) * channels,
            Base.Compression: 1,
            Base.PhotometricInterpretation: 2 if channels == 3 else 1,
            Base.SamplesPerPixel: channels,
            Base.RowsPerStrip: rows,
            Base.StripOffsets: tuple(range(0, pixels.nbytes, strips[0].nbytes)),  # Pillow adds the tags' length
            Base.StripByteCounts: tuple(strip.nbytes for strip in strips),
        }
    )
    with path.open("wb") as file:
        file.write(exif.tobytes()[_EXIF_PREFIX:])
        file.writelines(strip.astype(f"<u{pixels.itemsize}").tobytes() for strip in strips)
