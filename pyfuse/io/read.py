"""The one way to read a pair or a picture, over a table of readers that users can extend."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from traceback import format_exception_only
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from pyfuse.errors import InputError, PyfuseError, about
from pyfuse.io.flir import open_flir
from pyfuse.io.formats import Contents, image_contents, open_npy, open_pillow, pillow_limit
from pyfuse.io.levels import as_infrared, as_visible
from pyfuse.io.mfnet import split_channels
from pyfuse.io.pair_names import Pair, check_sides
from pyfuse.io.paths import check_file, refuse_unread_format
from pyfuse.io.picture import MAX_MEGAPIXELS, LoadedPair, Picture, check_shape, named, to_unit
from pyfuse.io.raster import place
from pyfuse.io.thermal import SeriesWindow, Window, check_window, meets_window
from pyfuse.io.tiff import open_tiff, with_gdal_masks

ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray | Picture
"""What a picture may be given as: a path, a PIL image, a channels-last array, or a `Picture`."""

PairSource = tuple[ImageSource, ImageSource] | Pair | LoadedPair | ImageSource
"""An item of a sequence of pairs: `(ir, vi)`, a `Pair` of files, a `LoadedPair`, or one source that holds both."""

ADD_READER = "import the code that calls register_reader for it, as {plugin} does on the command line"
PAIR_READER = "if its reader returns (ir, vi), give register_reader pair=True"
_ONE_PICTURE = "is a file with one picture, so the visible file must follow it"


class Reader(NamedTuple):
    """One file format."""

    suffixes: tuple[str, ...]  # by which its files are found in folders
    magic: tuple[bytes, ...]  # how its files may start
    open: Callable[[BinaryIO, float], Contents | None]  # given a file and `max_megapixels`; None passes the file on


# A file goes to the first reader that accepts its content, whatever its name.
READERS = [
    Reader((".jpg", ".jpeg"), (b"\xff\xd8\xff",), open_flir),
    Reader((".npy",), (np.lib.format.MAGIC_PREFIX,), open_npy),
    Reader((".tif", ".tiff"), (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), open_tiff),
    Reader((".png", ".jpg", ".jpeg", ".bmp", ".webp", ".gif", ".pgm", ".ppm"), (b"",), open_pillow),
]


def register_reader[Decoder: Callable[[Path], Any]](
    *suffixes: str,
    detect: bytes | Callable[[Path], bool] | None = None,
    pair: bool = False,
    size: Callable[[Path], tuple[int, int]] | None = None,
) -> Callable[[Decoder], Decoder]:
    """A decorator that teaches every function and command of pyfuse a file format.

    The decorated function takes a `Path`. It returns an upright (H, W) or (H, W, channels) array, or a `Picture` to
    state a unit or a mask. Whatever it raises becomes an InputError that names the file. Later readers go first.

    Args:
        suffixes: How the files' names end, such as ".toy". Folders are searched for these.
        detect: The bytes that the files start with, or a function that tells whether a path is in this format.
            Without it, the suffix decides.
        pair: Each file holds both pictures. The function then returns `(ir, vi)` or `(ir, vi, placement)`, with the
            placement as in `LoadedPair`.
        size: A function that reads (width, height) from a path's header, so that a picture over `max_megapixels` is
            refused before it is decoded. Without it, the limit is applied afterwards.

    >>> import numpy as np
    >>> from pyfuse.io import Picture, load_infrared, register_reader
    >>> @register_reader(".celsius")
    ... def read_celsius(path):
    ...     return Picture(np.loadtxt(path, ndmin=2), unit="degrees")
    >>> np.savetxt("wall.celsius", [[18.5, 21.0]])
    >>> picture = load_infrared("wall.celsius")
    >>> picture.unit, picture.pixels.tolist()
    ('degrees', [[18.5, 21.0]])
    """
    if not suffixes or not all(re.fullmatch(r"\.[^./]+", str(suffix)) for suffix in suffixes):
        raise InputError(f'expected suffixes, as in @register_reader(".toy"), not {suffixes}')
    if not (detect is None or isinstance(detect, bytes) or callable(detect)):
        raise InputError(f'detect must be bytes, such as b"TOY", or a function, not {detect!r}')
    endings = tuple(suffix.lower() for suffix in suffixes)

    def register(decode: Decoder) -> Decoder:
        def open_file(file: BinaryIO, max_megapixels: float) -> Contents | None:
            path = Path(file.name)
            if not (detect(path) if callable(detect) else detect or path.suffix.lower() in endings):
                return None
            shape = tuple(size(path))[::-1] if size else None
            if not pair:
                return Contents(shape, lambda: one(path), by_plugin=True)
            return Contents(shape, lambda: both(path)[1], lambda: both(path)[0], lambda: both(path), True)

        def one(path: Path) -> Any:
            if isinstance(picture := decode(path), tuple | list):
                raise InputError(f"expected one picture, not a {type(picture).__name__}", remedy=PAIR_READER)
            return picture

        def both(path: Path) -> tuple[Any, ...]:
            parts = decode(path)
            if not (isinstance(parts, tuple | list) and len(parts) in (2, 3)):
                raise InputError("its reader must return (ir, vi) or (ir, vi, placement)")
            return (*parts, None)[:3]

        READERS.insert(0, Reader(endings, (detect if isinstance(detect, bytes) else b"",), open_file))
        return decode

    return register


def load_pair(
    ir: ImageSource,
    vi: ImageSource | None = None,
    *,
    false_colour: bool = False,
    thermal_alpha: bool = False,
    visible_white: float | None = None,
    max_megapixels: float = MAX_MEGAPIXELS,
) -> LoadedPair:
    """Reads an infrared and a visible picture, each at its own size and in its own units.

    Each source is a path, a PIL image, a channels-last array or a `Picture`. Without `vi`, or with one path given
    twice, `ir` must hold both: a FLIR radiometric JPEG, a picture whose fourth channel is thermal, or a format
    registered with `pair=True`. `thermal_alpha` takes a fourth channel as thermal even if it looks like transparency.
    `visible_white` is the visible sample value of white. The other options are those of `load_infrared`. Unusable
    input raises InputError.

    >>> import numpy as np
    >>> from pyfuse.io import load_pair
    >>> pair = load_pair(np.array([[[10, 20, 30, 200]]], np.uint8), thermal_alpha=True)
    >>> pair.ir.pixels.tolist(), pair.vi.pixels.tolist()
    ([[200]], [[[10, 20, 30]]])
    """
    paths = [os.fspath(source) for source in (ir, vi) if isinstance(source, str | os.PathLike)]
    headers = [_header(path, max_megapixels) for path in paths]  # both, before any time goes on decoding either
    if len(paths) == 2:
        check_sides(*paths)
    if vi is None or (len(paths) == 2 and paths[0] == paths[1] and _may_hold_pair(headers[0])):
        infrared, visible, placement = _unpack(ir, thermal_alpha, max_megapixels)
    else:
        infrared = load_picture(ir, "ir", max_megapixels=max_megapixels)
        visible = load_picture(vi, "vi", max_megapixels=max_megapixels)
        visible, placement = replace(visible, has_alpha=False) if thermal_alpha else visible, place(infrared, visible)
    visible = replace(visible, white=visible_white or visible.white)
    name = " and ".join(dict.fromkeys((infrared.name, visible.name)))
    return LoadedPair(name, as_infrared(infrared, false_colour), as_visible(visible), placement)


def load_item(item: PairSource, load: Callable[..., LoadedPair] = load_pair) -> LoadedPair:
    """Reads one item of a sequence of pairs with `load`, which is called as `load_pair` is."""
    if isinstance(item, LoadedPair):
        return item
    if isinstance(item, Pair):
        return load(item.ir, item.vi)
    four_channels = isinstance(item, np.ndarray) and item.shape[2:] == (4,)
    if four_channels or isinstance(item, str | os.PathLike | Image.Image | Picture):
        return load(item)
    try:
        ir, vi = item
    except (TypeError, ValueError):
        found = type(item).__name__ + (f" of length {len(item)}" if isinstance(item, Sized) else "")
        raise InputError(f"each pair must be (ir, vi) or a file that holds both, not {found}") from None
    return load(ir, vi)


def series_window(
    window: Window | None, items: Iterable[PairSource], load: Callable[..., LoadedPair] = load_pair
) -> Window | None:
    """The window for a job on many pairs, some of which it may miss. Raises InputError if it misses them all."""
    if window is None:
        return None
    first: Picture | None = None
    for item in items:
        with suppress(InputError):  # the job reports this when it comes to that pair
            ir = load_item(item, load).ir
            if meets_window(ir.pixels, window):
                return SeriesWindow(window)
            first = first or ir
    if first:
        check_window(first.pixels, (window[0], window[1]), first.name)
    return SeriesWindow(window)


def load_infrared(
    source: ImageSource, *, false_colour: bool = False, max_megapixels: float = MAX_MEGAPIXELS
) -> Picture:
    """Reads infrared alone, as (H, W) samples in the file's own units. A radiometric JPEG gives its raw counts.

    Unless the reader states a unit, uint8 and floats within 0-1 are "levels", and all else is "counts". If pixels are
    missing, the samples are floats with NaN or infinity there. Colour is refused, unless `false_colour` lets its luma
    stand in. A file over `max_megapixels` is refused from its header.

    >>> import numpy as np
    >>> from pyfuse.io import load_infrared
    >>> picture = load_infrared(np.array([[291.5, np.nan]]))
    >>> picture.unit, picture.valid.tolist()
    ('counts', [[True, False]])
    """
    return as_infrared(load_picture(source, "ir", max_megapixels=max_megapixels), false_colour)


def load_visible(source: ImageSource, *, max_megapixels: float = MAX_MEGAPIXELS) -> Picture:
    """Reads a visible picture alone: (H, W, 3) if it has colour, else (H, W). Alpha goes to `valid` and `alpha`.

    Its samples are sRGB, and span the range of uint8, uint16 or 0-1 floats: 12-bit data in 16 bits is scaled up. They
    may share memory with `source`. A file over `max_megapixels` is refused from its header.

    >>> import numpy as np
    >>> from pyfuse.io import load_visible
    >>> picture = load_visible(np.array([[819, 4095]], np.uint16))
    >>> picture.pixels.tolist(), picture.white
    ([[13107, 65535]], 65535)
    """
    return as_visible(load_picture(source, "vi", max_megapixels=max_megapixels))


def load_picture(source: ImageSource, role: str, *, max_megapixels: float = MAX_MEGAPIXELS) -> Picture:
    """Reads a picture as it is stored, with all its channels, and upright.

    `role` names a source that is no file in errors. With the role "ir", a file that holds thermal data beside the
    picture that it shows gives that data. A file over `max_megapixels` is refused from its header.

    >>> from PIL import Image
    >>> from pyfuse.io import load_picture
    >>> load_picture(Image.new("RGBA", (1, 1), (1, 2, 3, 4)), "fused").pixels.tolist()
    [[[1, 2, 3, 4]]]
    """
    name = _name(source, role)
    if isinstance(source, np.ndarray | Picture):
        return named(source, name)
    file = getattr(source, "filename", None) if isinstance(source, Image.Image) else source
    with _opened(source, name, max_megapixels) as contents:
        decode = contents.infrared if role == "ir" and contents.infrared else contents.picture
        picture = named(decode(), name, max_megapixels)
        return with_gdal_masks(replace(picture, path=(path := Path(os.fsdecode(file)))), path) if file else picture


def read_infrared(
    source: ImageSource,
    *,
    window: Window | None = None,
    black_hot: bool = False,
    false_colour: bool = False,
    max_megapixels: float = MAX_MEGAPIXELS,
) -> np.ndarray:
    """Reads infrared as a new float32 (H, W) array in 0-1, with hot as 1.

    8-bit data and floats within 0-1 keep their levels. Anything else is raw data, and is windowed. This is
    `load_infrared` and then `Picture.scaled`, which explain the options.

    >>> import numpy as np
    >>> from pyfuse.io import read_infrared
    >>> read_infrared(np.array([[8000, 8025, 8100]], np.uint16)).tolist()
    [[0.0, 0.25, 1.0]]
    """
    return load_infrared(source, false_colour=false_colour, max_megapixels=max_megapixels).scaled(window, black_hot)


def read_visible(source: ImageSource, *, max_megapixels: float = MAX_MEGAPIXELS) -> np.ndarray:
    """Reads a visible picture as a new float32 array in 0-1: (H, W, 3) if it has colour, else (H, W).

    This is `load_visible`, divided by the value of white.

    >>> from PIL import Image
    >>> from pyfuse.io import read_visible
    >>> read_visible(Image.new("RGB", (1, 1), "yellow")).tolist()
    [[[1.0, 1.0, 0.0]]]
    """
    return to_unit(load_visible(source, max_megapixels=max_megapixels).pixels)


def check_headers(ir: Path, vi: Path | None, max_megapixels: float) -> None:
    """Refuses, without decoding, the files that `load_pair` could not take."""
    if vi and vi.is_dir():
        raise InputError("is a file, so the visible file must follow it", subject=ir)
    header = _header(ir, max_megapixels)
    if vi:
        _header(vi, max_megapixels)
        check_sides(ir, vi)
    elif not _may_hold_pair(header):
        raise InputError(_ONE_PICTURE, subject=ir, remedy=PAIR_READER if header.by_plugin else "")


def holds_pair(path: Path, thermal_alpha: bool) -> bool:
    """Whether a file is a whole pair. It is decoded only to judge a fourth channel, and not with `thermal_alpha`."""
    with suppress(InputError):
        header = _header(path, np.inf)
        return _may_hold_pair(header) and bool(header.pair or thermal_alpha or _unpack(path, False, MAX_MEGAPIXELS))
    return False


def known_suffixes() -> set[str]:
    return {suffix for reader in READERS for suffix in reader.suffixes}


def read_by_plugin(path: Path) -> bool:
    """Whether a reader from `register_reader` takes the file. If no reader does, this raises InputError."""
    return _header(path, np.inf).by_plugin


@contextmanager
def _opened(source: ImageSource, name: str, max_megapixels: float) -> Iterator[Contents]:
    """Checks the header, and turns whatever a decoder raises meanwhile into an InputError."""
    try:
        with pillow_limit(max_megapixels), ExitStack() as stack:
            if isinstance(source, Image.Image):
                contents = open_flir(source, max_megapixels) or image_contents(source)
            elif isinstance(source, str | os.PathLike):
                check_file(source)
                contents = _file_contents(stack.enter_context(Path(source).open("rb")), max_megapixels)
            else:
                raise InputError(f"expected a path, a PIL image or an array, not {type(source).__name__}")
            if contents.shape is not None:
                check_shape(contents.shape, name, max_megapixels)
            yield contents
    except PyfuseError:
        with about(name):
            raise
    except Image.UnidentifiedImageError as error:
        if isinstance(source, str | os.PathLike):
            refuse_unread_format(source)
        remedy = "" if Path(name).suffix.lower() in {"", *known_suffixes()} else f"for a new format, {ADD_READER}"
        raise InputError("not an image in a known format", subject=name, remedy=remedy) from error
    except Exception as error:  # on damaged data the decoders raise nearly every type there is
        if isinstance(error, OSError) and error.strerror and Path(str(error.filename or name)) == Path(name):
            raise InputError(error.strerror, subject=name) from error
        described = " ".join("".join(format_exception_only(error)).split())
        raise InputError(f"cannot be decoded: {described}", subject=name) from error


def _file_contents(file: BinaryIO, max_megapixels: float) -> Contents:
    start = file.read(max(len(magic) for reader in READERS for magic in reader.magic))
    for reader in READERS:
        file.seek(0)
        if start.startswith(reader.magic) and (contents := reader.open(file, max_megapixels)):
            return contents
    raise Image.UnidentifiedImageError


def _header(path: str | Path, max_megapixels: float) -> Contents:
    with _opened(path, str(path), max_megapixels) as contents:
        return contents


def _may_hold_pair(header: Contents) -> bool:
    return bool(header.pair) or (header.shape or ())[2:] == (4,)


def _unpack(source: ImageSource, thermal_alpha: bool, max_megapixels: float) -> tuple[Picture, Picture, Any]:
    name = _name(source, "ir")
    if not isinstance(source, np.ndarray | Picture):
        with _opened(source, name, max_megapixels) as contents:
            if contents.pair and (parts := contents.pair()):
                return named(parts[0], name, max_megapixels), named(parts[1], name, max_megapixels), parts[2]
    picture = load_picture(source, "ir", max_megapixels=max_megapixels)
    if picture.pixels.shape[2:] != (4,):
        raise InputError(_ONE_PICTURE, subject=name)
    return *split_channels(picture, thermal_alpha), None


def _name(source: ImageSource, role: str) -> str:
    if isinstance(source, Picture):
        return source.name or role
    return os.fspath(source) if isinstance(source, str | os.PathLike) else role
