"""Loads the frames of a stream. What would refuse a picture refuses a stream only if it holds for every frame."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import numpy as np

from pyfuse.alignment import PairOptions
from pyfuse.errors import Note
from pyfuse.io import ImageSource, LoadedPair, Picture, load_picture, load_visible
from pyfuse.io.levels import NoDataError
from pyfuse.io.picture import white_level
from pyfuse.io.read import PairSource, load_item
from pyfuse.io.thermal import check_window, meets_window


class FrameLoader:
    """Gives a `LoadedPair` for each frame or, if it has no infrared to fuse, its visible `Picture`."""

    def __init__(self, options: PairOptions) -> None:
        self._options = options
        self._missed: Picture | None = None  # the latest infrared, while the window has met none
        self._met = False
        self._empty: NoDataError | None = None
        self._empty_count = 0

    def item(self, item: PairSource) -> LoadedPair | Picture:
        return self._seen(item) if isinstance(item, LoadedPair) else load_item(item, cast(Any, self.pair))

    def pair(self, ir: ImageSource, vi: ImageSource | None = None) -> LoadedPair | Picture:
        try:
            return self._seen(self._options.load(ir, vi))
        except NoDataError as error:
            self._empty, self._empty_count = self._empty or error, self._empty_count + 1
            stored = load_picture(ir if vi is None else vi, "vi", max_megapixels=self._options.max_megapixels)
            return visible_alone(replace(stored, white=self._options.visible_white or stored.white))

    def finish(self) -> list[Note]:
        """Raises InputError if no frame had data, or if the window missed them all."""
        if self._missed and (window := self._options.window):
            check_window(self._missed.pixels, (window[0], window[1]), self._missed.name)
        if not self._empty:
            return []
        if not (self._met or self._missed):
            raise self._empty
        later = f", nor in {self._empty_count - 1} later" if self._empty_count > 1 else ""
        return [Note(f"has no data in a frame{later}, so nothing is fused there", subject=self._empty.note.subject)]

    def _seen(self, pair: LoadedPair) -> LoadedPair:
        window = self._options.window
        self._met = self._met or not window or meets_window(pair.ir.pixels, window)
        self._missed = None if self._met else replace(pair.ir, pixels=pair.ir.pixels.copy())  # buffers may be reused
        return pair


def visible_alone(stored: Picture) -> Picture:
    """`load_visible`, but a frame with nothing to show is black."""
    with suppress(NoDataError):
        return load_visible(stored)
    in_colour = stored.pixels.shape[2:] >= (3,)
    return load_visible(np.zeros((*stored.pixels.shape[:2], 3 if in_colour else 1), np.uint8))


def largest_white(pictures: Iterable[Picture]) -> float:
    """The white that serves all these loaded visible frames, or 0 if their files state it."""
    white = 0.0
    for picture in pictures:
        white = max(white, picture.inferred_white or 0)
        if white == white_level(np.dtype(np.uint16)):
            break
    return white


def under_white(picture: Picture, white: float) -> Picture:
    """A loaded visible picture as if its inferred white, should it have one, had been at least `white`."""
    if not (picture.stored and picture.inferred_white and picture.inferred_white < white):
        return picture
    again = load_visible(replace(picture.stored, white=white))  # scaling it down would keep its highlights clipped
    return replace(again, inferred_white=white, stored=picture.stored, stored_in_colour=picture.stored_in_colour)
