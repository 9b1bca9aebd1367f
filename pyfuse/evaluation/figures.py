"""A report's figures: a few pairs beside their fusions, and the distributions of the scores."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from markupsafe import Markup
from PIL import Image

from pyfuse.io import luma

_OVERVIEW_SIDE = 640
_INSET_SHARE = 6  # of the shorter side
_INSET_MAX_SIDE = 160
# Okabe and Ito's colours, which stay apart under colour blindness; dashes tell further methods apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#777777")
_DASHES = ((), (6, 3), (2, 3), (8, 3, 2, 3))
_NO_METADATA = dict.fromkeys(("Date", "Creator", "Format", "Type"))
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "pyfuse",  # so that equal scores give equal files
    "lines.scale_dashes": False,
    "axes.formatter.useoffset": False,
    "grid.color": "#8793a540",  # translucent, for light and dark pages
}


class Sample:
    """One uint8 pair and its fusions, compressed. The sources alone place the inset, so that it favours no method."""

    def __init__(self, name: str, ir: np.ndarray, vi: np.ndarray, fused: Mapping[str, np.ndarray]) -> None:
        self.name = name
        self.height, self.width = ir.shape[:2]
        self.side = min(max(min(self.height, self.width) // _INSET_SHARE, 1), _INSET_MAX_SIDE)
        self.top, self.left = _busiest_square(ir, vi, self.side)
        self.views = [self._view(*labelled) for labelled in [("Infrared", ir), ("Visible", vi), *fused.items()]]

    def _view(self, label: str, pixels: np.ndarray) -> tuple[str, str, str]:
        """The label, and the data URLs of the reduced picture and of the lossless inset."""
        image = Image.fromarray(pixels)
        inset = image.crop((self.left, self.top, self.left + self.side, self.top + self.side))
        image.thumbnail((_OVERVIEW_SIDE, _OVERVIEW_SIDE))
        return label, _data_url(image, "jpeg"), _data_url(inset, "png")


def _busiest_square(ir: np.ndarray, vi: np.ndarray, side: int) -> tuple[int, int]:
    """The top and left of the square where infrared adds most to the visible picture, as a warm target does."""
    infrared, visible = (luma(x.astype(np.float32)) if x.ndim == 3 else x.astype(np.float32) for x in (ir, vi))
    excess = infrared - visible
    excess[excess < 0] /= 8  # or the edge of a bright sky would always win
    step = max(side // 2, 1)
    squares = np.lib.stride_tricks.sliding_window_view(excess, (side, side))[::step, ::step]
    spread = np.array([row.std(axis=(1, 2)) for row in squares])
    row, column = divmod(int(spread.argmax()), spread.shape[1])
    return row * step, column * step


def _data_url(image: Image.Image, kind: str) -> str:
    file = io.BytesIO()
    image.save(file, kind, quality=88)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def line_style(method: int) -> tuple[str, tuple[int, ...]]:
    """The colour and dashes of the method with this index."""
    lap, colour = divmod(method, len(_COLOURS))
    return _COLOURS[colour], _DASHES[lap % len(_DASHES)]


def distribution_plot(series: Mapping[str, np.ndarray]) -> Markup | None:
    """For each method, the share of its defined values that are at most x, as inline SVG. Infinities lie off the plot.

    It is None without a finite value. The names never reach matplotlib, which would take a `$` for mathematics.
    pyplot is not used, so the caller's backend is never chosen or changed.
    """
    if not any(np.isfinite(values).any() for values in series.values()):
        return None
    from matplotlib import figure, style

    file = io.StringIO()
    with style.context(["default", _STYLE]):
        plot = figure.Figure(figsize=(4.2, 2.5))
        axes = plot.add_axes((0.13, 0.12, 0.8, 0.84), frame_on=False, ylim=(0, 1))
        axes.set_yticks(np.linspace(0, 1, 5), ["0%", "25%", "50%", "75%", "100%"])
        axes.locator_params("x", nbins=5)
        axes.tick_params(bottom=False, left=False, pad=2)
        axes.grid(clip_on=False)
        for method, values in enumerate(series.values()):
            if (defined := values[~np.isnan(values)]).size:
                colour, dashes = line_style(method)
                axes.ecdf(defined, color=colour, dashes=dashes, linewidth=1.8, clip_on=False, gid=f"curve{method}")
        plot.savefig(file, format="svg", transparent=True, metadata=_NO_METADATA)
    svg = Markup("<svg" + file.getvalue().partition("<svg")[2])
    for method, name in enumerate(series):  # a curve shows its name under the pointer
        svg = svg.replace(Markup(f'<g id="curve{method}">'), Markup('<g class="curve"><title>{}</title>').format(name))
    return svg
