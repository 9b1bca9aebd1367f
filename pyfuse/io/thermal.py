"""Map raw thermal counts or temperatures to 0-1."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from pyfuse.errors import InputError

Window = tuple[float, float]  # the values shown as black and white

_TELEMETRY_ROWS = 4  # the most that camera cores put above or below a frame
_TELEMETRY_SHARE = 0.25  # of such a row's values that are far from the scene's
_DEAD_LINE = 0.95  # of a row or column; a hot wire seldom follows one so far
_PERCENTILES = (0.5, 99.5)
_SCENE_MARGIN = 0.5  # how far a target may widen either end of the window, in spans of the scene...
_NOISE_MARGIN = 32  # ...or in steps of its noise, where that is further
_FAR = 5  # in spans of a window
_SAMPLE_PIXELS = 2**21
_SCENE_SAMPLES = 2**14
# What is written where nothing was measured: zero, a sensor's full scale, or a number such as -9999.
_FILL_VALUES = (0, 2**12 - 1, 2**14 - 1, 2**15 - 1, 2**16 - 1)
_FILL_BELOW = -999
# No reading at all, wherever a scene lies: a run of nines, absolute zero, or another of the usual markers.
_MARKERS = re.compile(r"-?9{3,}(\.9+)?|-99(\.9+)?|-273(\.\d+)?|-459\.67|-3276[78]|-1000|-8888|-28672")
_HUGE_RATIO = 30  # a number such as 65535 or 3.4e38 is a fill too, if it is this many times the scene's values
_LEAST_KELVIN = 150  # zero is a fill only in a scene above this, which is not in Celsius
_FILL_BLUR = 2  # pixels over which bilinear resampling mixes a fill into the scene
_WIDEST_BLUR = 32  # half of those pixels, where a frame was enlarged or a wider filter was used
_BLURRED_SHARE = 0.1  # of the edge of a fill, the rest of which may be sharp
_FILL_ROUNDING = 1e-6  # relative; resampling in float32 does not leave a fill exactly as it was


class SeriesWindow(tuple[float, float]):
    """A window for many pictures or frames. Some of them may lie wholly outside it, as a cold scene does."""

    __slots__ = ()


def apply_window(raw: Any, window: Window, *, black_hot: bool = False) -> Any:
    """Scales one picture linearly to new float32 values in 0-1, with hot as 1. NaN and infinity get the median.

    `raw` is an array or a tensor. A tensor stays on its device, and the host does not wait for it.
    """
    low, high = window
    if isinstance(raw, np.ndarray):
        values, floating = np.empty(raw.shape, np.float32), raw.dtype.kind == "f"
        exact = np.result_type(raw.dtype, np.float32)  # float32 would merge large 32-bit counts
        with np.errstate(over="ignore"):
            np.subtract(raw, low, out=values, dtype=exact, casting="same_kind")
            values /= (high - low) or 1.0
        values.clip(0, 1, out=values)
        if floating and not (finite := np.isfinite(raw)).all():  # the median looks neither hot nor cold
            values[~finite] = np.median(values[finite], overwrite_input=True) if finite.any() else 0
    else:
        floating = raw.is_floating_point()
        wide = raw.double() if raw.itemsize > (4 if floating else 2) else raw.float()
        values = (wide - low).float().div_((high - low) or 1.0).clamp_(0, 1)
        if floating and not (raw.is_cpu and raw.sum().isfinite()):
            values.masked_fill_(~(finite := raw.isfinite()), np.nan)
            middle = finite.sum().view(1) // 2  # nanmedian would wait for a GPU
            values = values.where(finite, values.flatten().sort().values.gather(0, middle).nan_to_num())
    if black_hot:
        values *= -1
        values += 1
    return values


def as_window(window: Any) -> Window:
    if np.shape(window) != (2,) or not -np.inf < window[0] < window[1] < np.inf:
        raise InputError(f"window must be two numbers, the lower first, not {window}")
    return window if isinstance(window, SeriesWindow) else (float(window[0]), float(window[1]))


def meets_window(raw: np.ndarray, window: Window) -> bool:
    """Whether the window shows anything of these values, and not all of them as black or all as white."""
    low, high = map(np.float64, window)

    def within(part: np.ndarray) -> np.ndarray:
        return (part >= low) & (part <= high) & (part != 0)  # zero may be a dead pixel, or a border

    def is_solid(mask: np.ndarray) -> bool:
        """Whether it holds more than dead pixels, rows and columns."""
        if min(mask.shape) <= 2:
            return bool(mask.any())
        lines = (mask.mean(0) > _DEAD_LINE) | (mask.mean(1, keepdims=True) > _DEAD_LINE)
        return bool(_of_blocks(mask, np.minimum).any()) or has_neighbours(mask & ~lines)

    if within(raw[::8, ::8]).mean() > _TELEMETRY_SHARE:  # a sample decides most
        return True
    above, below = telemetry_rows(raw)
    if is_solid(within(scene := raw[above : len(raw) - below])):
        return True
    coldest, hottest = find_window(raw)
    return coldest <= window[1] and (hottest >= window[0] or is_solid((scene > high) & ~np.isin(scene, _FILL_VALUES)))


def check_window(raw: np.ndarray, window: Window, name: str) -> None:
    """Refuses a window that would erase the picture. A `SeriesWindow` is refused only if it is far below the values."""
    low, high = window
    if isinstance(window, SeriesWindow):
        if not np.fmin.reduce(raw, axis=None) > high + _FAR * (high - low):
            return
    elif meets_window(raw, window):
        return
    coldest, hottest = find_window(raw)
    side = "above" if hottest < low else "far below" if coldest > high + _FAR * (high - low) else "below"
    raise InputError(
        f"the window of {low:g} to {high:g} is {side} the infrared's values, which mostly run from {coldest:g} to "
        f"{hottest:g}; give it in the file's own units",
        subject=name or None,
    )


def find_fills(values: np.ndarray, valid: np.ndarray | None, extremes: Window) -> np.ndarray | None:
    """Where a number such as 9999, -273.15 or 3.4e38 stands in for a missing reading, or None if nowhere.

    It must be at an end of the valid values, whose `extremes` are given, and further from the scene than the scene's
    own span. The pixels beside it into which resampling has mixed it count too.
    """
    if values.dtype.kind == "u":  # whose full scale is a saturated reading
        return None
    step = 1 + min(values.shape[:2]) // 64
    sample = values[::step, ::step] if valid is None else values[::step, ::step][valid[::step, ::step]]
    may_be_kelvin = 2 * np.count_nonzero(sample > _LEAST_KELVIN) >= np.count_nonzero(sample)
    zero_may_fill = values.dtype.kind == "f" and _LEAST_KELVIN < extremes[1] < 2**31 and may_be_kelvin
    ends = dict.fromkeys((*_plateaus(sample, extremes), *extremes))
    if not (suspects := [x for x in ends if _is_marker(x) or _is_huge(x) or (zero_may_fill and not x)]):
        return None
    usable = np.True_ if valid is None else valid.reshape(valid.shape + (1,) * (values.ndim - 2))
    with np.errstate(over="ignore"):
        exact = {x: np.isclose(values, np.float64(x), rtol=_FILL_ROUNDING, atol=0) for x in suspects}

    def sample_outside(masks: dict[float, np.ndarray]) -> np.ndarray:
        rest = values[usable & ~np.any(list(masks.values()), axis=0)]
        return rest[:: 1 + rest.size // _SCENE_SAMPLES].astype(np.float64)

    if not (rest := sample_outside(exact)).size:  # a dropped frame, unless its one value could be a reading
        is_dropped = all(_is_marker(value) or abs(value) > 2**32 for value in extremes)
        return np.ones(values.shape, bool) if is_dropped else None
    eligible, typical = usable | np.isinf(values), np.median(rest)  # 3.4e38 overshoots to infinity
    places = {x: _with_blur(place, eligible & _nearer(values, x, typical)) for x, place in exact.items()}
    near = {x: _grown(place.copy()) for x, place in places.items()}
    if not (scene := sample_outside(near)).size:  # fills may be scattered all over
        scene, places, near = rest, exact, exact
    low, high = np.percentile(scene, _PERCENTILES)
    floor, ceiling = np.float64(2 * low - high), np.float64(2 * high - low)
    for value, place in places.items():
        unheard_of = abs(value) > _HUGE_RATIO * max(-low, high) if value else low > _LEAST_KELVIN
        is_border = _is_huge(value) and np.count_nonzero(place[:: len(place) - 1 or 1, [0, -1]]) > 1  # of its corners
        if (unheard_of or is_border or _is_marker(value)) and not floor <= value <= ceiling:
            colder, hotter = values < floor, values > ceiling
            overshot = extremes[0] < value < extremes[1]  # by a filter that rings on the scene's side as well
            return place | (near[value] & (colder | hotter if overshot else colder if value < floor else hotter))
    return None


def _plateaus(sample: np.ndarray, extremes: Window) -> Iterator[float]:
    """The commonest value near each extreme. A cubic or Lanczos filter overshoots a fill, so that it is no extreme."""
    low, high = map(np.float64, extremes)
    reach = high / 4 - low / 4
    for outer in (sample[sample < low + reach], sample[sample > high - reach]):
        found, counts = np.unique_counts(outer)
        if counts.max(initial=0) > 1:
            yield float(found[counts.argmax()])


def _nearer(values: np.ndarray, fill: float, typical: np.float64) -> np.ndarray:
    """Where the values are nearer to the fill than to a typical reading."""
    halfway = fill / 2 + typical / 2
    return values > halfway if fill > halfway else values < halfway


def _with_blur(exact: np.ndarray, mostly_fill: np.ndarray) -> np.ndarray:
    """A fill's place, with the rings round it that are mostly fill, and as many again that are partly so."""
    place = exact
    for width in range(_WIDEST_BLUR):
        ring = _grown(place.copy(), 1) & ~place
        if np.count_nonzero(ring & mostly_fill) <= _BLURRED_SHARE * np.count_nonzero(ring):
            return _grown(place, width)
        place = place | (ring & mostly_fill)
        if np.count_nonzero(place) > 2 * np.count_nonzero(exact):  # more slope than plateau, as of a real object
            break
    return exact


def find_window(raw: np.ndarray, flat_fills: bool = True) -> Window:
    """The window for (H, W) values of any type, of which at least one is finite.

    Percentiles alone would stretch a plain background over the whole range and lose a small target
    in it. The extremes alone would let one flame flatten the scene. So the window starts at the
    percentiles and reaches a bounded way towards the extremes. With `flat_fills`, any flat area far from the scene may
    be a fill, whatever its value.
    """
    if raw.dtype.kind == "f" and (infinite := np.isinf(raw)).any():
        raw = np.where(infinite, np.nan, raw)
    above, below = telemetry_rows(raw)
    raw = raw[above : len(raw) - below]
    coldest, hottest = _solid_extremes(raw)
    sample = raw[:: 1 + raw.size // _SAMPLE_PIXELS].astype(np.float64)
    usable = (sample >= coldest) & (sample <= hottest)
    for value, fill in _fills(sample, usable, (coldest, hottest), flat_fills).items():
        usable &= ~fill
        if value == coldest:  # at the other end it may be a target, which needs room above the scene
            coldest = float(sample[usable].min())
    live = sample[usable]
    low, high = np.percentile(live, _PERCENTILES) if live.size else (0, 0)
    if low == high:
        return coldest, hottest
    noise = np.abs(np.diff(live.clip(low, high))).mean()
    margin = max(_SCENE_MARGIN * (high - low), _NOISE_MARGIN * noise)
    return float(max(coldest, low - margin)), float(min(hottest, high + margin))


def telemetry_rows(raw: np.ndarray) -> tuple[int, int]:
    """How many rows at the top and at the bottom hold a camera's status words, not the scene."""
    inner = raw[_TELEMETRY_ROWS:-_TELEMETRY_ROWS]
    step = 1 + min(raw.shape) // 64
    sample = inner[::step, ::step].astype(np.float64)
    sample = sample[np.isfinite(sample)]
    if len(inner) < 4 * _TELEMETRY_ROWS or not sample.size:
        return 0, 0
    low, high = np.percentile(sample, (5, 95))

    def count(rows: np.ndarray) -> int:
        foreign = ((rows < 2 * low - high) | (rows > 2 * high - low)).mean(axis=1) > _TELEMETRY_SHARE
        # What goes on past the last row that could be telemetry is scenery, such as a cold sky.
        return 0 if foreign[-1] else int(np.flatnonzero(foreign).max(initial=-1)) + 1

    return count(raw[: _TELEMETRY_ROWS + 1]), count(raw[::-1][: _TELEMETRY_ROWS + 1])


def scene_rows(raw: np.ndarray, vi_shape: tuple[int, ...]) -> slice:
    """All rows but those of telemetry, if they are what makes the frame taller than the visible picture's shape."""
    surplus = len(raw) - round(raw.shape[1] * vi_shape[0] / vi_shape[1])
    if 0 < surplus <= _TELEMETRY_ROWS:
        above, below = telemetry_rows(raw)
        if bool(above) != bool(below):
            return slice(surplus, None) if above else slice(-surplus)
    return slice(None)


def _fills(values: np.ndarray, usable: np.ndarray, extremes: Window, flat_fills: bool) -> dict[float, np.ndarray]:
    """Those extremes that are no part of the scene, such as the border of a warped frame, and where each lies."""
    # A flat area may also be a drawn scene's plain background, which is its coldest part but seldom below zero.
    flat = [value for value in extremes if flat_fills and (value < 0 or value == extremes[1])]
    flat = [value for value in flat if 100 * np.count_nonzero(values == value) > _PERCENTILES[0] * values.size]
    known = [value for value in extremes if value in _FILL_VALUES or value <= _FILL_BELOW]
    places = {value: _grown(values == value) for value in known + flat}
    if not places or not (rest := values[usable & ~np.any(list(places.values()), axis=0)]).size:
        return {}
    low, high = np.percentile(rest, _PERCENTILES)
    return {value: place for value, place in places.items() if 0 < high - low < max(low - value, value - high)}


def _is_marker(value: float) -> bool:
    return any(_MARKERS.fullmatch(f"{value:.{digits}g}") for digits in (6, 7))


def _is_huge(value: float) -> bool:
    """Whether it is the end of an integer type, a large power of ten, or beyond any measurement."""
    size = abs(value)
    return size in (2**15 - 1, 2**16 - 1) or size >= 2**31 - 1 or (size >= 10**4 and np.log10(size).is_integer())


def _grown(mask: np.ndarray, pixels: int = _FILL_BLUR) -> np.ndarray:
    """The mask itself, dilated."""
    for lines in (mask, mask.swapaxes(0, 1)) * pixels:
        lines[1:] |= lines[:-1]
        lines[:-1] |= lines[1:]
    return mask


def has_neighbours(mask: np.ndarray) -> bool:
    """Whether any two true pixels lie side by side, or one above the other."""
    return bool((mask[1:] & mask[:-1]).any() or (mask[:, 1:] & mask[:, :-1]).any())


def _of_blocks(values: np.ndarray, pick: np.ufunc) -> np.ndarray:
    """The least or the greatest value of every 2x2 block."""
    rows = pick(values[1:], values[:-1])
    return pick(rows[:, 1:], rows[:, :-1])


def _solid_extremes(values: np.ndarray) -> Window:
    """The extremes that a whole 2x2 block reaches, which dead pixels, rows and columns do not."""
    if min(values.shape) > 1:
        coldest = np.fmin.reduce(_of_blocks(values, np.maximum), axis=None)
        hottest = np.fmax.reduce(_of_blocks(values, np.minimum), axis=None)
        if coldest < hottest:
            return float(coldest), float(hottest)
    return float(np.nanmin(values)), float(np.nanmax(values))  # too small or too flat for blocks to tell
