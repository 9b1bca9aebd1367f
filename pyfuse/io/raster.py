"""Where a raster lies on the ground, by its GeoTIFF tags and sidecar files, and so where one lies in another.

GDAL never opens a user's file, which could lead it to other files or to the network. It is shown a copy of the tags
and the sidecars, in memory. Rasters that state the same are on one grid, and need no GDAL at all.
"""

import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
import tifffile

from pyfuse.errors import InputError, needs_extra
from pyfuse.io.picture import Picture

Tags = dict[int, Any]

_SCALE, _TIE_POINTS, _MATRIX, _KEYS, _KEY_NUMBERS, _KEY_TEXT, _RPC = 33550, 33922, 34264, 34735, 34736, 34737, 50844
_TYPES = dict.fromkeys((_SCALE, _TIE_POINTS, _MATRIX, _KEY_NUMBERS, _RPC), "d") | {_KEYS: "H", _KEY_TEXT: "s"}
_MODEL_TYPE, _RASTER_TYPE, _GEOGRAPHIC, _PROJECTED, _VERTICAL = 1024, 1025, 2048, 3072, 4096
_DEGREES, _PIXEL_IS_POINT, _USER_DEFINED = 2, 2, 32767
_TO_CENTRES = np.array([[1, 0, -0.5], [0, 1, -0.5], [0, 0, 1]])  # from GDAL's columns and rows
_SLACK = 1e-4  # pixels
_LARGEST_SIDECAR = 2**24
_NO_DATA = re.compile(rb"<NoDataValue[^<>]{0,99}>\s*([-+]?\d+(\.\d*)?([eE][-+]?\d+)?)\s*<")
# A .aux.xml without these holds only statistics, as QGIS leaves beside any picture that it has shown.
_AUX_ELEMENTS = (b"<GeoTransform", b"<SRS", b"<GCPList", b"<GeodataXform", b'domain="RPC"')


class Ground(NamedTuple):
    """What GDAL makes of a `Georeference`."""

    crs: Any  # None if it is not stated
    model: Any  # of the stored pixels: an affine transform, a list of ground control points, or RPCs


@dataclass(frozen=True)
class Georeference:
    """What a raster's files say of its place."""

    shape: tuple[int, ...]  # upright
    orientation: int
    tags: Tags
    sidecars: dict[str, bytes]  # by how their names would end beside a TIFF
    name: str = field(compare=False)

    def same_grid(self, other: "Georeference") -> bool:
        """Whether the two evidently state the same. Where they do not, GDAL may yet find one grid."""
        if (self.shape, self.orientation) != (other.shape, other.orientation):
            return False
        transforms, systems = (self.transform(), other.transform()), (self._system(), other._system())
        if transforms[0] is None or transforms[1] is None:
            return (self.tags, self.sidecars) == (other.tags, other.sidecars)
        corners = np.array([[0, 1, 0], [0, 0, 1], [0, 0, 0]]) * max(self.shape) + [[0], [0], [1]]
        apart = np.abs((transforms[0] - transforms[1]) @ corners).max()
        return apart <= _SLACK * np.abs(transforms[0][:, :2]).max() and (systems[0] == systems[1] or not all(systems))

    def transform(self) -> np.ndarray | None:
        """The 2x3 matrix from GDAL's columns and rows to the ground, if the tags or a world file alone give one."""
        tags = {tag: np.ravel(value).tolist() for tag, value in self.tags.items()}
        half = 0.5 * (self._keys().get(_RASTER_TYPE) == _PIXEL_IS_POINT)
        if self.sidecars.keys() - {".wld", ".prj"}:
            return None
        match tags.get(_SCALE), tags.get(_TIE_POINTS), tags.get(_MATRIX), self.sidecars.get(".wld", b"").split():
            case [a, e, *_], [column, row, _, x, y, _], _, _ if e > 0:
                return np.array([[a, 0, x - (column + half) * a], [0, -e, y + (row + half) * e]])
            case None, None, [a, b, _, x, d, e, _, y, *_], _:
                return np.array([[a, b, x - half * (a + b)], [d, e, y - half * (d + e)]])
            case None, None, None, [_, _, _, _, _, _] as numbers:
                with suppress(ValueError):
                    return np.array(numbers, float).reshape(3, 2).T @ _TO_CENTRES
        return None

    def epsg(self) -> int | None:
        """The code of the coordinate system, if that tells all of it."""
        code = self._system()
        return code if isinstance(code, int) and _VERTICAL not in self._keys() else None

    def _keys(self) -> dict[int, int]:
        entries = np.ravel(self.tags.get(_KEYS, ()))[4:].tolist()
        return dict(zip(entries[::4], entries[3::4], strict=False))

    def _system(self) -> Any:
        """What tells one coordinate system from another: its EPSG code, or else all that is said of it."""
        keys = self._keys()
        code = keys.get(_GEOGRAPHIC if keys.get(_MODEL_TYPE) == _DEGREES else _PROJECTED, _USER_DEFINED)
        if code != _USER_DEFINED:
            return code
        if keys.keys() - {_RASTER_TYPE}:
            return [self.tags.get(tag) for tag in (_KEYS, _KEY_NUMBERS, _KEY_TEXT)]
        return self.sidecars.get(".prj")

    def to_stored(self) -> np.ndarray:
        """The 3x3 matrix from upright pixels, with centres at whole numbers, to GDAL's columns and rows."""
        height, width = self.shape
        x = [-1, 0, width - 0.5] if self.orientation in (2, 3, 6, 7) else [1, 0, 0.5]
        y = [0, -1, height - 0.5] if self.orientation in (3, 4, 7, 8) else [0, 1, 0.5]
        return np.array([*((y, x) if self.orientation in (5, 6, 7, 8) else (x, y)), [0, 0, 1]])

    def ground(self) -> Ground | None:
        """None if the files prove to give no coordinates."""
        stub = io.BytesIO()
        with _gdal(self.name) as rasterio, ExitStack() as stack:
            values = {tag: x.encode("latin-1", "replace") if isinstance(x, str) else x for tag, x in self.tags.items()}
            tags = [(tag, _TYPES[tag], np.size(value), value, True) for tag, value in values.items()]
            tifffile.imwrite(stub, np.zeros((1, 1), np.uint8), extratags=tags)
            folder = str(uuid4())
            for ending, data in (self.sidecars | {".tif": stub.getvalue()}).items():
                file = stack.enter_context(rasterio.MemoryFile(data, dirname=folder, filename=f"raster{ending}"))
            raster = stack.enter_context(file.open(driver="GTiff"))
            crs, (points, points_crs) = raster.crs, raster.gcps
            if not crs and ".prj" in self.sidecars:
                crs = rasterio.CRS.from_wkt(self.sidecars[".prj"].decode(errors="replace"))
            if not raster.transform.is_identity:
                return Ground(crs, raster.transform)
            if points:
                return Ground(points_crs or crs, points)
            if raster.rpcs:
                return Ground(rasterio.CRS.from_epsg(4326), raster.rpcs)
            if ".wld" in self.sidecars and self.transform() is None:
                raise ValueError("its world file does not hold six numbers")
        return None


@dataclass(frozen=True)
class Placement:
    """An infrared and a visible raster that state different grids."""

    ir: Georeference
    vi: Georeference

    def locate(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, float] | None:
        """Where the visible pixels in columns `x` and rows `y` lie in the infrared, or None if one has no coordinates.

        Gives (rows, columns, 2) infrared x and y, with NaN where its projection has no such place; and the number
        of infrared columns that go once round the Earth, or 0 if they are not of longitude.
        """
        ir, vi = self.ir.ground(), self.vi.ground()
        if not (ir and vi):
            return None
        places = np.stack([*np.meshgrid(x, y), np.ones((len(y), len(x)))]).reshape(3, -1)
        with _gdal(self.vi.name):
            columns, rows, _ = self.vi.to_stored() @ places
            east, north = _through(vi.model, columns, rows, to_ground=True)
        with _gdal(self.ir.name):
            if ir.crs and vi.crs and ir.crs != vi.crs:  # one that states no system is taken to share the other's
                east, north = _reprojected(vi.crs, ir.crs, east, north)
            stored = np.stack([*_through(ir.model, east, north, to_ground=False), places[2]])
        upright = np.linalg.solve(self.ir.to_stored(), stored)[:2].T.reshape(len(y), len(x), 2)
        longitudes = ir.crs and ir.crs.is_geographic and getattr(ir.model, "is_rectilinear", False) and ir.model.a
        return upright, abs(360 / ir.model.a) if longitudes and self.ir.orientation == 1 else 0


def place(ir: Picture, vi: Picture) -> Placement | None:
    """None unless both pictures are georeferenced, and differently."""
    if (infrared := _georeference(ir)) and (visible := _georeference(vi)):
        return None if infrared.same_grid(visible) else Placement(infrared, visible)
    return None


def geotiff_tags(picture: Picture, left: int = 0, top: int = 0) -> Tags:
    """The GeoTIFF tags that put an upright result where this picture lies, from that column and row on."""
    stated = _georeference(picture)
    if not stated or not (stated.sidecars or stated.orientation != 1 or left or top):
        return picture.metadata().geotiff
    to_stored = stated.to_stored() @ [[1, 0, left], [0, 1, top], [0, 0, 1]] @ _TO_CENTRES
    if stated.sidecars.keys() == {".wld"} and not stated.tags and (transform := stated.transform()) is not None:
        return {_MATRIX: (*np.insert(transform @ to_stored, 2, 0, axis=1).ravel().tolist(), *[0.0] * 7, 1.0)}
    if not (ground := stated.ground()):
        return picture.metadata().geotiff
    with _gdal(stated.name) as rasterio, rasterio.MemoryFile() as file:
        turn = rasterio.Affine(*to_stored[:2].flat)
        if isinstance(ground.model, rasterio.Affine):
            model = {"transform": ground.model @ turn}
        elif isinstance(ground.model, list):
            point = rasterio.control.GroundControlPoint
            model = {"gcps": [point(*(~turn @ (p.col, p.row))[::-1], p.x, p.y, p.z) for p in ground.model]}
        else:
            ground.model.samp_off -= left
            ground.model.line_off -= top
            model = {"rpcs": ground.model} if stated.orientation == 1 else {}
        file.open(driver="GTiff", width=1, height=1, count=1, dtype="uint8", crs=ground.crs, **model).close()
        with tifffile.TiffFile(io.BytesIO(file.read())) as tiff:
            found = {tag.code: tag.value for tag in tiff.pages.first.tags if tag.code in _TYPES}
    return {tag: value if isinstance(value, str) else tuple(np.ravel(value).tolist()) for tag, value in found.items()}


def sidecars(path: Path) -> dict[str, Path]:
    """The files that georeference a picture, by how their names would end beside a TIFF."""
    stem, suffix = os.path.splitext(path)  # noqa: PTH122 (pathlib would take as long as the look-ups)

    def first(start: str, *endings: str) -> Path | None:
        names = (start + cased for ending in endings for cased in (ending.lower(), ending.upper()))
        return next((Path(name) for name in names if os.path.isfile(name) and os.path.getsize(name)), None)  # noqa: PTH113, PTH202

    found = {
        ".wld": first(stem, f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld"),
        ".tab": first(stem, ".tab"),
        ".rpb": first(stem, ".rpb"),
        "_rpc.txt": first(stem, "_rpc.txt"),
    }
    if (aux := first(stem + suffix, ".aux.xml")) and any(map(_read(aux).__contains__, _AUX_ELEMENTS)):
        found[".tif.aux.xml"] = aux
    if found[".wld"]:
        found[".prj"] = first(stem, ".prj")
    return {ending: file for ending, file in found.items() if file}


def stated_no_data(path: Path) -> float | None:
    """The no-data value in a picture's .aux.xml."""
    aux = Path(f"{path}.aux.xml")
    found = os.path.isfile(aux) and _NO_DATA.search(_read(aux))  # noqa: PTH113
    return float(found[1]) if found else None


def with_sidecars(*pictures: Path) -> list[Path]:
    """The pictures, and every file beside them that has a say in where they lie or what is missing."""
    files = []
    for path in pictures:
        masks = [Path(f"{path}.msk"), *([Path(f"{path}.aux.xml")] if stated_no_data(path) is not None else [])]
        files += [path, *dict.fromkeys([*sidecars(path).values(), *filter(os.path.isfile, masks)])]
    return files


def _georeference(picture: Picture) -> Georeference | None:
    metadata = picture.metadata()
    tags = {tag: value for tag, value in metadata.geotiff.items() if tag in _TYPES}
    beside = sidecars(picture.path) if picture.path else {}
    if tags.keys() >= {_SCALE, _TIE_POINTS} or _MATRIX in tags:  # to which GDAL prefers only a .aux.xml
        beside = {ending: file for ending, file in beside.items() if ending == ".tif.aux.xml" or _KEYS not in tags}
    if not (beside or tags.keys() & {_TIE_POINTS, _MATRIX, _RPC}):
        return None
    contents = {ending: _read(file) for ending, file in beside.items()}
    return Georeference(picture.pixels.shape[:2], metadata.orientation, tags, contents, picture.name)


def _read(sidecar: Path) -> bytes:
    try:
        with sidecar.open("rb") as file:
            return file.read(_LARGEST_SIDECAR)
    except OSError as error:
        raise InputError(error.strerror or "cannot be read", subject=sidecar) from error


@contextmanager
def _gdal(name: str) -> Iterator[Any]:
    """rasterio, with whatever it raises turned into an InputError."""
    with needs_extra("geo", "placing a raster by its coordinates"):
        import rasterio
        import rasterio.warp
    try:
        with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN=False), warnings.catch_warnings():
            warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
            yield rasterio
    except Exception as error:  # GDAL's own errors have no public base class
        cause = f"its georeferencing cannot be used: {' '.join(str(error).split())[:200]}"
        raise InputError(cause, subject=name, remedy="{stretch:True} and {align:True} ignore it") from error


def _through(model: Any, x: np.ndarray, y: np.ndarray, to_ground: bool) -> tuple[np.ndarray, np.ndarray]:
    """From columns and rows to the ground, or back. RPCs are taken at their scene's mean height."""
    from rasterio import Affine, transform

    if isinstance(model, Affine):
        return (model if to_ground else ~model) @ (x, y)
    height = getattr(model, "height_off", 0)
    with transform.get_transformer(model)() as transformer:
        if to_ground:
            return transformer.xy(y, x, height, offset="ul")
        return transformer.rowcol(x, y, height, op=np.positive)[::-1]


def _reprojected(source: Any, target: Any, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """(2, N) coordinates in the other system, and NaN for the points that it cannot hold."""
    from rasterio import warp

    # GDAL raises for a transformation's first 20 points that fail, and from then on gives infinity for them.
    for _ in range(32):
        with suppress(Exception):
            return np.nan_to_num(warp.transform(source, target, x, y), nan=np.nan, posinf=np.nan, neginf=np.nan)
    return np.array(warp.transform(source, target, x, y))
