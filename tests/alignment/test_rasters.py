"""Rasters that GDAL writes, of one made-up landscape, must meet where their coordinates say."""

import sys

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import pyfuse
from pyfuse.alignment import Alignment, PairOptions, plan_registration, read_overlap, read_registered
from pyfuse.cli import main
from pyfuse.errors import InputError, MissingExtraError
from pyfuse.io import load_pair, load_visible
from pyfuse.io.raster import geotiff_tags

rasterio = pytest.importorskip("rasterio")
from rasterio import Affine, shutil, warp  # noqa: E402
from rasterio.control import GroundControlPoint  # noqa: E402

UTM = "EPSG:32616"
GRID, SHAPE = Affine(10, 0, 450_000, 0, -10, 3_400_000), (60, 80)  # of the visible raster
WINDOW = PairOptions(window=(0, 1))


def heat(transform, shape, crs=UTM):
    """Waves of 0.1 to 0.9. An error of a tenth of a visible pixel changes them by 0.007."""
    rows, columns = np.indices(shape).reshape(2, -1) + 0.5
    east, north = np.array(warp.transform(crs, UTM, *(transform @ (columns, rows))))
    return np.float32(0.5 + 0.2 * np.sin(east / 40) + 0.2 * np.sin(north / 30)).reshape(shape)


def write(path, pixels, transform=None, crs=UTM, point=False, **profile):
    height, width = pixels.shape
    with rasterio.open(path, "w", None, width, height, 1, crs, transform, pixels.dtype, **profile) as raster:
        raster.update_tags(**{"AREA_OR_POINT": "Point"} if point else {})
        raster.write(pixels, 1)
    return path


def world_file(path, transform):
    centred = transform @ Affine.translation(0.5, 0.5)
    path.write_text("".join(f"{getattr(centred, name)!r}\n" for name in "adbecf"))


def moved(columns, rows):
    return GRID @ Affine.translation(columns, rows)


@pytest.fixture
def vi(tmp_path):
    return write(tmp_path / "vi.tif", np.zeros(SHAPE, np.uint8), GRID)


def assert_placed(ir, vi, least=0.2, atol=0.007):
    pair, box = (overlap := read_overlap(ir, vi, WINDOW)).pair, overlap.box
    assert pair.coverage.mean() >= least
    assert_allclose(pair.ir[box][3:-3, 3:-3], heat(GRID, SHAPE)[box][3:-3, 3:-3], atol=atol)


@pytest.mark.parametrize(
    ("transform", "shape"),
    [
        (moved(20.4, -10.7), SHAPE),
        (moved(-9, -9) @ Affine.scale(2.5), (40, 50)),
        (moved(11, 7) @ Affine.scale(0.3, 0.4), (110, 190)),
        (moved(40, -30) @ Affine.rotation(40), (90, 90)),
        (moved(0, 60) @ Affine.scale(1, -1), SHAPE),
        (moved(80, 0) @ Affine.rotation(90) @ Affine.scale(0.5, 2), (40, 120)),
    ],
    ids=["shifted", "coarser", "finer", "turned", "south up", "on its side"],
)
@pytest.mark.parametrize("point", [False, True])
def test_any_grid_is_placed(tmp_path, vi, transform, shape, point):
    assert_placed(write(tmp_path / "ir.tif", heat(transform, shape), transform, point=point), vi)


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857", "EPSG:32617", "+proj=laea +lat_0=50 +lon_0=-60 +units=ft"])
def test_any_coordinate_system_is_placed(tmp_path, vi, crs):
    bounds = rasterio.transform.array_bounds(*SHAPE, GRID)
    transform, width, height = warp.calculate_default_transform(UTM, crs, *SHAPE[::-1], *bounds)
    assert_placed(write(tmp_path / "ir.tif", heat(transform, (height, width), crs), transform, crs), vi, least=1)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("way", ["points", "tfw", "TIFW", "wld", "aux", "aux over tags", "prj", "rpc"])
def test_every_way_to_state_coordinates_is_read(tmp_path, vi, way):
    crs, transform, path = UTM, moved(15, 10) @ Affine.rotation(5), tmp_path / "ir.tif"
    if way in ("prj", "rpc"):
        (west,), (north,) = warp.transform(UTM, crs := "EPSG:4326", [GRID.c + 100], [GRID.f - 100])
        transform = Affine(1e-4, 0, west, 0, -1e-4, north)
    pixels = heat(transform, SHAPE, crs)
    if way == "points":
        places = [(0, 0), (80, 0), (0, 60), (80, 60)]
        write(path, pixels, gcps=[GroundControlPoint(y, x, *(transform @ (x, y))) for x, y in places])
    elif way == "rpc":
        one, longitude, latitude = np.eye(20)[:3].tolist()
        west, north = transform @ (0.5, 0.5)
        rpcs = rasterio.rpc.RPC(0, 1, north, 0.01, one, latitude, 0, -100, west, 0.01, one, longitude, 0, 100)
        write(path, pixels, crs=None, rpcs=rpcs)
    elif way.startswith("aux"):
        write(path, pixels, *((GRID,) if way == "aux over tags" else (None, None)))
        numbers = ",".join(map(str, transform.to_gdal()))
        (tmp_path / "ir.tif.aux.xml").write_text(f"<PAMDataset><GeoTransform>{numbers}</GeoTransform></PAMDataset>")
    else:
        tifffile.imwrite(path, pixels)
        world_file(path.with_suffix(".tfw" if way == "prj" else f".{way}"), transform)
        if way == "prj":
            path.with_suffix(".prj").write_text(rasterio.CRS.from_user_input(crs).to_wkt(version="WKT1_ESRI"))
    assert_placed(path, vi)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_world_file_refers_to_the_stored_pixels_and_reaches_the_result(tmp_path, orientation):
    exif, transform = Image.Exif(), moved(-20, -20)
    exif[274] = orientation
    Image.fromarray(np.uint8(heat(GRID, SHAPE) * 255)).save(vi := tmp_path / "vi.png", exif=exif)
    world_file(tmp_path / "vi.pgw", GRID)
    pair = read_registered(write(tmp_path / "ir.tif", heat(transform, (100, 120)), transform), vi, WINDOW)
    assert_allclose(pair.ir, pair.vi / 255, atol=0.005)
    tags = [(tag, "H" if tag == 34735 else "d", len(v), v) for tag, v in geotiff_tags(load_visible(vi)).items()]
    tifffile.imwrite(tmp_path / "result.tif", pair.ir, extratags=tags)
    with rasterio.open(tmp_path / "result.tif") as result:
        assert_allclose(pair.ir, heat(result.transform, result.shape), atol=1e-4)


def test_beyond_the_infrared_the_visible_picture_shows_and_within_it_nothing_fades(tmp_path, vi):
    pixels = np.random.default_rng(0).integers(1, 256, SHAPE, np.uint8)
    expected = np.zeros(SHAPE, np.uint8)
    expected[10:, 30:] = pixels[:50, :50]
    ir = write(tmp_path / "ir.tif", pixels, moved(30, 10))
    assert_array_equal(pyfuse.fuse(ir, vi, "max"), expected)
    assert_array_equal(pyfuse.fuse(ir, vi, "max", stretch=True), pixels)
    assert read_overlap(ir, vi).region == (30, 10, 50, 50)


def test_of_a_mosaic_only_the_part_in_view_is_windowed_and_resampled(tmp_path, vi):
    mosaic = np.full((900, 900), 30000, np.uint16)
    mosaic[500:560, 300:380] = tile = np.uint16(heat(GRID, SHAPE) * 1000 + 8000)
    ir = write(tmp_path / "ir.tif", mosaic, moved(-300, -500))
    plan = plan_registration(load_pair(ir, vi), PairOptions())
    assert mosaic[plan.rows, plan.columns].shape == (64, 84)
    assert_allclose(pyfuse.fuse(ir, vi, "max"), pyfuse.fuse(tile, vi, "max").astype(int), atol=1)


def test_a_visible_raster_may_lie_within_one_infrared_pixel(tmp_path, vi):
    ir = write(tmp_path / "ir.tif", np.full((3, 3), 99, np.uint8), GRID @ Affine.scale(1e6))
    assert (pyfuse.fuse(ir, vi, "max") == 99).all()


@pytest.mark.parametrize("west", [-180, 0, 360])
@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:4326", Affine(1, 0, -40, 0, -1, 30)),
        ("EPSG:3832", Affine(1e5, 0, -1e6, 0, -1e5, 3e6)),
        ("+proj=ortho +lon_0=170", Affine(1e5, 0, -1e6, 0, -1e5, 3e6)),
    ],
    ids=["Greenwich", "date line", "past the limb"],
)
def test_longitudes_go_round(tmp_path, west, crs, transform):
    waves = np.float32(0.5 + 0.4 * np.sin(np.radians(np.arange(360) + west + 0.5) * 4))
    ir = write(tmp_path / "ir.tif", np.tile(waves, (180, 1)), Affine(1, 0, west, 0, -1, 90), "EPSG:4326")
    pair = read_registered(ir, write(tmp_path / "vi.tif", np.zeros(SHAPE, np.uint8), transform, crs), WINDOW)
    longitudes, _ = warp.transform(crs, "EPSG:4326", *(transform @ (np.arange(60) + 0.5, np.full(60, 30.5))))
    assert_allclose(pair.ir[30, :60], 0.5 + 0.4 * np.sin(np.radians(longitudes) * 4), atol=0.02)
    assert (pair.coverage[30, :60].all(), pair.coverage[30, -1]) == (True, "ortho" not in crs)


@pytest.mark.parametrize(
    ("transform", "crs", "missing"),
    [
        (moved(5000, 0), UTM, np.s_[:0]),
        (moved(80, 0), UTM, np.s_[:0]),
        (GRID, "EPSG:32617", np.s_[:0]),
        (GRID, "EPSG:32716", np.s_[:0]),
        (moved(60, 85) @ Affine.rotation(-45), UTM, np.s_[:0]),
        (moved(50, 0), UTM, np.s_[:, :30]),
    ],
    ids=["far", "touching", "next zone", "south", "across a corner", "only no-data"],
)
def test_rasters_that_do_not_meet_are_refused(tmp_path, vi, transform, crs, missing):
    pixels = np.ones(SHAPE, np.float32)
    pixels[missing] = np.nan
    with pytest.raises(InputError, match=r"ir\.tif and .*vi\.tif: by their coordinates, the rasters do not overlap"):
        read_registered(write(tmp_path / "ir.tif", pixels, transform, crs), vi)


def test_one_grid_needs_no_rasterio(tmp_path, vi, monkeypatch):
    same = write(tmp_path / "same.tif", heat(GRID, SHAPE), GRID, point=True)
    (tmp_path / "same.tif.aux.xml").write_text("<PAMDataset><PAMRasterBand band='1'/></PAMDataset>")
    other = write(tmp_path / "other.tif", heat(GRID, SHAPE), moved(1, 0))
    Image.new("L", SHAPE[::-1]).save(plain := tmp_path / "plain.png")
    world_file(tmp_path / "plain.pgw", GRID)
    monkeypatch.setitem(sys.modules, "rasterio", None)
    assert read_registered(same, plain).coverage is None
    assert geotiff_tags(load_visible(plain))[34264][:8] == (10, 0, 0, 450_000, 0, -10, 0, 3_400_000)
    assert read_registered(same, vi).coverage is None
    assert read_registered(other, vi, PairOptions(stretch=True)).coverage is None
    with pytest.raises(MissingExtraError, match=r"\[geo\]"):
        read_registered(other, vi)


def test_a_sidecar_cannot_lead_to_another_file(tmp_path, vi):
    (tmp_path / "elsewhere.wkt").write_text(rasterio.CRS.from_epsg(32716).to_wkt())
    ir = write(tmp_path / "ir.tif", heat(moved(9, 9), SHAPE), moved(9, 9))
    (tmp_path / "ir.tif.aux.xml").write_text(f"<PAMDataset><SRS>{tmp_path / 'elsewhere.wkt'}</SRS></PAMDataset>")
    assert_placed(ir, vi)


def test_a_broken_world_file_is_not_passed_over(tmp_path, vi):
    tifffile.imwrite(tmp_path / "ir.tif", heat(GRID, SHAPE))
    (tmp_path / "ir.tfw").write_text("10\n0\n0\n-10\n")
    with pytest.raises(InputError, match=r"ir\.tif: .* world file does not hold six numbers"):
        read_registered(tmp_path / "ir.tif", vi)


def test_align_writes_what_the_coordinates_say(tmp_path, vi, capsys):
    transform = moved(12, 5) @ Affine.scale(2)
    ir = write(tmp_path / "ir.tif", np.zeros((20, 30), np.uint8), transform)
    with pytest.raises(SystemExit, match="0"):
        main(["align", str(ir), str(vi), "-o", str(tmp_path / "rig.json")])
    assert "From the coordinates" in "".join(capsys.readouterr())
    assert_allclose(Alignment.load(tmp_path / "rig.json").matrix, [[2, 0, 12.5], [0, 2, 5.5], [0, 0, 1]], atol=1e-6)


def test_landsat_crops_meet_where_their_tags_say(data):
    ir, vi = (data / "cameras" / f"shifted_{side}.tif" for side in ("ir", "vi"))
    stored, options = load_pair(ir, vi), {"model": "mean", "window": (15000, 30000)}
    expected = stored.vi.pixels.copy()
    expected[40:, 60:] = pyfuse.fuse(stored.ir.pixels[:-40, :-60], expected[40:, 60:], **options)
    assert_allclose(pyfuse.fuse(ir, vi, **options), expected.astype(int), atol=1)


def test_the_mask_that_gdal_appends_to_a_jpeg_is_read(tmp_path):
    valid = np.add.outer(np.arange(21), np.arange(35)) > 17
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 35, 21, 1, UTM, moved(0, 0), "uint8") as raster:
        raster.write(np.full((1, 21, 35), 90, np.uint8))
        raster.write_mask(valid)
    shutil.copy(tmp_path / "a.tif", tmp_path / "b.jpg", driver="JPEG")
    assert not (tmp_path / "b.jpg.msk").exists()
    assert_array_equal(load_visible(tmp_path / "b.jpg").valid, valid)


@pytest.mark.parametrize("boxes", [{"GeoJP2": "NO"}, {"GMLJP2": "NO"}])
def test_a_jpeg_2000_with_coordinates_is_not_taken_for_a_plain_picture(tmp_path, vi, boxes):
    write(tmp_path / "a.tif", np.full((32, 32), 90, np.uint8), moved(0, 0))
    shutil.copy(tmp_path / "a.tif", tmp_path / "a.jp2", driver="JP2OpenJPEG", **boxes)
    with pytest.raises(InputError, match="JPEG 2000 with coordinates"):
        load_pair(tmp_path / "a.jp2", vi)


@pytest.mark.parametrize(("crs", "point"), [(UTM, False), (UTM, True), ("EPSG:4326", False)])
def test_a_png_keeps_its_place_without_rasterio(tmp_path, monkeypatch, crs, point):
    grid = GRID if crs == UTM else Affine(0.01, 0, -87, 0, -0.01, 30)
    source = write(tmp_path / "a.tif", np.full(SHAPE, 90, np.uint8), grid, crs, point)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "rasterio", None)
        pyfuse.inference.fuse_file(source, source, tmp_path / "out.png", "max")
    with rasterio.open(tmp_path / "out.png") as raster:
        assert (raster.transform, f"EPSG:{raster.crs.to_epsg()}") == (pytest.approx(grid), crs)
