"""Why a path cannot be read, told before anything waits on it or guesses."""

import os
import re
import stat
from pathlib import Path

from pyfuse.errors import InputError

NO_URLS = "is a URL, and pyfuse reads only local files; download it first"

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:[/\\]|/vsi\w+/")  # a Path has made one slash of the two; GDAL has /vsicurl/
_UNREAD_FORMATS = {
    rb"FFF\0": "is a FLIR SEQ, CSQ or FFF recording, which pyfuse does not read; export it as 16-bit TIFF frames",
    rb"....ftyp(hei[cx]|mif1)(?!.*avif)": "is a HEIF picture, which pyfuse does not read; export it as JPEG or PNG",
    rb"version https://git-lfs": "is a Git LFS pointer, not the file itself; git lfs pull fetches that",
    rb"\Z": "is empty",
}


def is_url(path: str | os.PathLike[str]) -> bool:
    """Whether this is an address on a network, and no local file or folder of a like name."""
    start = _URL.match(os.fspath(path))
    return start is not None and not os.path.lexists(start[0])


def check_file(path: str | os.PathLike[str]) -> None:
    """Raises InputError unless this is a regular file. It is not opened, since a pipe would wait for its writer."""
    try:
        mode = Path(path).stat().st_mode
    except OSError as error:
        cause = "is a link that leads to no file" if os.path.islink(path) else str(error.strerror)  # noqa: PTH114 (never raises)
        raise InputError(NO_URLS if is_url(path) else cause, subject=path) from error
    if stat.S_ISDIR(mode):
        raise InputError("is a folder, not a file", subject=path)
    if not stat.S_ISREG(mode):
        raise InputError("is a pipe, socket or device; save its content as a file first", subject=path)


def refuse_unread_format(path: str | os.PathLike[str]) -> None:
    """Names a whole file of a kind that no reader takes, which might else be called damaged."""
    with Path(path).open("rb") as file:
        start = file.read(32)
    for magic, cause in _UNREAD_FORMATS.items():
        if re.match(magic, start, re.DOTALL):
            raise InputError(cause, subject=path)
