import struct

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps, PngImagePlugin
from PIL.ExifTags import GPS, IFD, Base
from torch import nn

from pyfuse.errors import InputError
from pyfuse.inference import fuse_file, fuse_folder, fuse_video
from pyfuse.io import find_pairs, write_image
from pyfuse.io.metadata import LEFT_OUT, Metadata, is_geotiff

PIXELS = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)
POSITION = {GPS.GPSLatitudeRef: "N", GPS.GPSLatitude: (48, 51, 29.625), GPS.GPSAltitude: 35.5}
XMP = '<x:xmpmeta><rdf:Description tiff:Orientation="6" dji:GimbalYaw="-92.5" by="Noël"/></x:xmpmeta>'.encode()
GEOTIFF = [
    (33550, "d", 3, (0.05, 0.05, 0.0)),
    (33922, "d", 6, (0.0, 0.0, 0.0, 448251.123456789, 5411932.987654321, 0.0)),
    (34735, "H", 8, (1, 1, 0, 1, 3072, 0, 1, 32631)),
    (34736, "d", 1, 298.257223563),
    (34737, "s", 0, "WGS 84 / UTM zone 31N|"),
]


class Visible(nn.Module):
    def forward(self, ir, vi):
        return vi


@pytest.fixture(params=["jpg", "png", "tif"])
def photo(request, tmp_path, monkeypatch):
    """A picture taken on its side, with a partner in ir.png."""
    monkeypatch.chdir(tmp_path)
    exif = Image.Exif()
    exif.update({Base.Orientation: 6, Base.Make: "Acme", Base.Software: "Camera 1", Base.Artist: "Zoë".encode()})
    exif[IFD.Exif] = {Base.DateTimeOriginal: "2024:05:06 07:08:09", Base.ExifImageWidth: 10, Base.MakerNote: b"preview"}
    exif[IFD.GPSInfo] = POSITION
    if request.param == "tif":
        exif[Base.XMLPacket] = XMP
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", XMP.decode())
    Image.fromarray(PIXELS).save(f"vi.{request.param}", exif=exif.tobytes(), tiffinfo=dict(exif), xmp=XMP, pnginfo=text)
    Image.new("L", (6, 10)).save("ir.png")
    return f"vi.{request.param}"


@pytest.mark.parametrize(
    ("suffix", "depth"), [("png", 8), ("png", 16), ("jpg", 8), ("webp", 8), ("tif", 8), ("tif", 16)]
)
def test_keeping_carries_exif_gps_and_xmp_over_but_nothing_stale(photo, tmp_path, suffix, depth):
    for _ in range(2):  # the mark lets the second run replace the first
        fuse_file("ir.png", photo, f"out.{suffix}", Visible(), depth=depth, keep_metadata=True, on_note=pytest.fail)
    with Image.open(f"out.{suffix}") as image:
        exif = image.getexif()
        assert (exif[Base.Make], exif[Base.Software]) == ("Acme", "pyfuse")
        assert exif.get_ifd(IFD.GPSInfo) == POSITION
        taken = {Base.DateTimeOriginal: "2024:05:06 07:08:09", Base.ExifImageWidth: 6, Base.ExifImageHeight: 10}
        assert exif.get_ifd(IFD.Exif) == taken | {Base.ColorSpace: 1}  # sRGB
        assert image.info["xmp"] == XMP.replace(b'"6"', b'"1"')
        assert ImageOps.exif_transpose(image).size == (6, 10)
    assert "Zoë".encode() in (tmp_path / f"out.{suffix}").read_bytes()


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tif"])
def test_by_default_only_the_camera_and_the_time_carry_over(photo, tmp_path, suffix):
    notes = []
    fuse_file("ir.png", photo, output := tmp_path / f"out.{suffix}", Visible(), on_note=notes.append)
    with Image.open(output) as image:
        exif = image.getexif()
        assert (exif[Base.Make], exif.get_ifd(IFD.Exif)[Base.DateTimeOriginal]) == ("Acme", "2024:05:06 07:08:09")
        assert IFD.GPSInfo not in exif
    assert not any(secret.encode() in output.read_bytes() for secret in ("Zoë", "Gimbal", str(tmp_path)))
    assert notes == [LEFT_OUT]


@pytest.mark.parametrize(
    "name",
    """Artist Copyright ImageDescription XPAuthor XPComment HostComputer CameraSerialNumber BodySerialNumber
    LensSerialNumber CameraOwnerName UserComment RelatedSoundFile""".split(),  # noqa: SIM905
)
@pytest.mark.parametrize("text", ["secret", "\0 "])
def test_a_tag_that_may_identify_is_named_unless_it_is_blank(tmp_path, name, text):
    exif, tag, notes = Image.Exif(), Base[name], []
    in_main = tag < 0x8299 or name.startswith(("XP", "CameraSerial"))
    exif.update({tag: text.encode()} if in_main else {IFD.Exif: {tag: text.encode()}})
    Image.new("L", (4, 4)).save(source := tmp_path / "a.png", exif=exif)
    for keep in (False, True):
        fuse_file(source, source, tmp_path / "out.png", Visible(), keep_metadata=keep, on_note=notes.append)
        assert (b"secret" in (tmp_path / "out.png").read_bytes()) == (keep and text == "secret")
    assert notes == [LEFT_OUT] * (text == "secret")


def test_a_folder_run_says_once_what_it_left_out(tmp_path):
    exif, notes = Image.Exif(), []
    exif[IFD.GPSInfo] = POSITION
    for name in ("a_ir", "a_vi", "b_ir", "b_vi"):
        Image.new("L", (4, 4)).save(tmp_path / f"{name}.jpg", exif=exif)
    assert len(list(fuse_folder(find_pairs(tmp_path), tmp_path / "out", Visible(), on_note=notes.append))) == 2
    assert notes == [LEFT_OUT]


def test_stripping_leaves_only_the_software(photo):
    fuse_file("ir.png", photo, "out.jpg", Visible(), strip_metadata=True)
    assert dict(Image.open("out.jpg").getexif()) == {Base.Software: "pyfuse"}


def test_a_damaged_tag_costs_only_itself(tmp_path):
    entries = struct.pack("<HHI4s", Base.Make, 2, 4, b"Abc") + struct.pack("<HHII", Base.YResolution, 5, 1, 9999)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    Image.fromarray(PIXELS[..., 0]).save(source := tmp_path / "a.jpg", exif=exif)
    with pytest.warns(UserWarning):
        fuse_file(source, source, tmp_path / "out.png", Visible())
    assert dict(Image.open(tmp_path / "out.png").getexif()) == {Base.Make: "Abc", Base.Software: "pyfuse"}


def test_an_unwritable_or_huge_tag_costs_only_itself(tmp_path):
    metadata = Metadata({Base.Make: "Acme", Base.XResolution: "fine", Base.ImageDescription: "long" * 20000})
    write_image(tmp_path / "out.jpg", PIXELS, metadata, keep_metadata=True)
    assert dict(Image.open(tmp_path / "out.jpg").getexif()) == {Base.Make: "Acme", Base.Software: "pyfuse"}


@pytest.mark.parametrize(
    "layout", [{}, {"byteorder": ">", "tile": (16, 16), "compression": "zlib"}, {"bigtiff": True}], ids=str
)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_geotiff_stays_one_in_a_folder(tmp_path, layout, dtype):
    pixels = PIXELS.astype(dtype) * dtype(np.iinfo(dtype).max // 255)
    tifffile.imwrite(tmp_path / "map_vi.tif", pixels, extratags=GEOTIFF, **layout)
    Image.new("L", (10, 6)).save(tmp_path / "map_ir.png")
    [(_, error)] = fuse_folder(find_pairs(tmp_path), tmp_path / "out", Visible(), depth=8 * dtype().itemsize)
    assert error is None
    with tifffile.TiffFile(tmp_path / "map_vi.tif") as source, tifffile.TiffFile(tmp_path / "out/map.tif") as result:
        assert result.geotiff_metadata == source.geotiff_metadata
        assert result.geotiff_metadata["ProjectedCSTypeGeoKey"] == 32631
        assert [result.pages.first.tags[tag].dtype for tag, *_ in GEOTIFF] == [12, 12, 3, 12, 2]
        np.testing.assert_array_equal(result.asarray(), pixels)


@pytest.mark.parametrize("suffix", ["tif", "png", "jpg", "webp", "bmp"])
def test_a_turned_raster_keeps_its_place_in_every_format(tmp_path, suffix):
    rasterio = pytest.importorskip("rasterio")
    source, output = tmp_path / "a.tif", tmp_path / f"out.{suffix}"
    tifffile.imwrite(source, PIXELS[..., 0], extratags=[*GEOTIFF, (Base.Orientation, "H", 1, 3)])
    for _ in range(2):
        fuse_file(source, source, output, Visible())
    with rasterio.open(source) as stored, rasterio.open(output) as result:
        assert result.crs.to_epsg() == 32631
        assert result.xy(0, 0) == pytest.approx(stored.xy(5, 9), abs=1e-6)
        assert result.xy(5, 0) == pytest.approx(stored.xy(0, 9), abs=1e-6)
    fuse_file(source, source, output, Visible(), strip_metadata=True)
    assert sorted(tmp_path.iterdir()) == [source, output]
    assert not is_geotiff(output)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_a_sidecar_that_a_gis_rewrote_never_places_a_stripped_result(tmp_path, suffix):
    rasterio = pytest.importorskip("rasterio")
    source, output = tmp_path / "a.tif", tmp_path / f"out.{suffix}"
    tifffile.imwrite(source, PIXELS[..., 0], extratags=GEOTIFF)
    fuse_file(source, source, output, Visible())
    with rasterio.open(output) as result:
        result.stats()  # which GDAL stores in the sidecar
    with pytest.raises(InputError, match=r"aux\.xml: exists"):
        fuse_file(source, source, output, Visible(), strip_metadata=True)
    fuse_file(source, source, output, Visible(), strip_metadata=True, overwrite=True)
    assert sorted(tmp_path.iterdir()) == [source, output]


def test_a_sidecar_of_mere_statistics_is_left_alone(tmp_path):
    Image.new("L", (10, 6)).save(source := tmp_path / "a.png")
    (sidecar := tmp_path / "out.png.aux.xml").write_text("<PAMDataset><PAMRasterBand band='1'/></PAMDataset>")
    fuse_file(source, source, tmp_path / "out.png", Visible())
    assert sidecar.exists()


@pytest.mark.parametrize("sidecar", ["a_vi.pgw", "a_vi.png.msk"])
def test_a_sidecar_is_a_source_of_pictures_and_video(tmp_path, monkeypatch, sidecar):
    pytest.importorskip("av")
    monkeypatch.chdir(tmp_path)
    for side in ("ir", "vi"):
        Image.new("L", (10, 6)).save(f"a_{side}.png")
    fuse_file("a_ir.png", "a_vi.png", "out/a.png", Visible())
    fuse_video(".", None, "out/a.mp4", Visible())
    if sidecar.endswith(".msk"):
        tifffile.imwrite(sidecar, np.tri(6, 10, dtype=np.uint8) * 255)
    else:
        (tmp_path / sidecar).write_text("2\n0\n0\n-2\n101\n499\n")
    with pytest.raises(InputError, match="other sources"):
        fuse_file("a_ir.png", "a_vi.png", "out/a.png", Visible())
    with pytest.raises(InputError, match="other sources"):
        fuse_video(".", None, "out/a.mp4", Visible())


def test_control_points_reach_the_sidecar(tmp_path):
    rasterio = pytest.importorskip("rasterio")
    points = [(0, 0, 0, 500, 900, 0), (10, 0, 0, 510, 901, 0), (0, 6, 0, 501, 894, 0)]
    write_image(tmp_path / "a.png", PIXELS, Metadata(geotiff={33922: np.ravel(points) * 1.0, 34735: GEOTIFF[2][3]}))
    with rasterio.open(tmp_path / "a.png") as result:
        found, crs = result.gcps
    assert ([(p.col, p.row, 0, p.x, p.y, p.z) for p in found], crs.to_epsg()) == (points, 32631)


def test_a_picture_with_a_world_file_gives_a_geotiff(tmp_path):
    rasterio = pytest.importorskip("rasterio")
    for side in ("ir", "vi"):
        Image.new("L", (10, 6)).save(tmp_path / f"map_{side}.png")
    (tmp_path / "map_vi.pgw").write_text("2\n0\n0\n-2\n101\n499\n")
    assert [error for _, error in fuse_folder(find_pairs(tmp_path), tmp_path / "out", Visible())] == [None]
    with rasterio.open(tmp_path / "out/map.tif") as result:
        assert tuple(result.bounds) == (100, 488, 120, 500)


@pytest.mark.parametrize("format", [None, "tif", "webp", "bmp", "jpg"])
def test_the_visible_outline_survives_or_is_named(tmp_path, format):
    alpha, notes = np.tile(np.uint8([0, 0, 1, 128, *[255] * 6]), (6, 1)), []
    Image.fromarray(np.dstack([PIXELS, alpha])).save(tmp_path / "a_vi.png")
    Image.new("L", (10, 6)).save(tmp_path / "a_ir.png")
    [(_, error)] = fuse_folder(find_pairs(tmp_path), tmp_path / "out", Visible(), format=format, on_note=notes.append)
    assert error is None
    with Image.open(*(tmp_path / "out").iterdir()) as result:
        if format == "jpg":
            assert (result.mode, ["outline" in note for note in notes]) == ("RGB", [True])
        else:
            np.testing.assert_array_equal(result.getchannel("A"), alpha)
