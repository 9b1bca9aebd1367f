import struct

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from PIL.ExifTags import GPS, IFD, Base
from torch import nn

from pyfuse.errors import InputError
from pyfuse.inference import fuse_file, fuse_folder
from pyfuse.io import find_pairs, write_image
from pyfuse.io.metadata import Metadata

PIXELS = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)
POSITION = {GPS.GPSLatitudeRef: "N", GPS.GPSLatitude: (48, 51, 29.625), GPS.GPSAltitude: 35.5}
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
    Image.fromarray(PIXELS).save(f"vi.{request.param}", exif=exif.tobytes(), tiffinfo=dict(exif))
    Image.new("L", (6, 10)).save("ir.png")
    return f"vi.{request.param}"


@pytest.mark.parametrize(
    ("suffix", "depth"), [("png", 8), ("png", 16), ("jpg", 8), ("webp", 8), ("tif", 8), ("tif", 16)]
)
def test_exif_and_gps_carry_over_but_nothing_stale(photo, tmp_path, suffix, depth):
    for _ in range(2):  # the mark lets the second run replace the first
        fuse_file("ir.png", photo, f"out.{suffix}", Visible(), depth=depth)
    with Image.open(f"out.{suffix}") as image:
        exif = image.getexif()
        assert (exif[Base.Make], exif[Base.Software]) == ("Acme", "pyfuse")
        assert exif.get_ifd(IFD.GPSInfo) == POSITION
        taken = {Base.DateTimeOriginal: "2024:05:06 07:08:09", Base.ExifImageWidth: 6, Base.ExifImageHeight: 10}
        assert exif.get_ifd(IFD.Exif) == taken
        assert ImageOps.exif_transpose(image).size == (6, 10)
    assert "Zoë".encode() in (tmp_path / f"out.{suffix}").read_bytes()


def test_stripping_leaves_only_the_mark(photo):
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
    write_image(tmp_path / "out.jpg", PIXELS, metadata)
    assert dict(Image.open(tmp_path / "out.jpg").getexif()) == {Base.Make: "Acme", Base.Software: "pyfuse"}


@pytest.mark.parametrize(
    "layout", [{}, {"byteorder": ">", "tile": (16, 16), "compression": "zlib"}, {"bigtiff": True}], ids=str
)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_geotiff_stays_one_in_a_folder(tmp_path, layout, dtype):
    tifffile.imwrite(tmp_path / "map_vi.tif", PIXELS.astype(dtype), extratags=GEOTIFF, **layout)
    Image.new("L", (10, 6)).save(tmp_path / "map_ir.png")
    [(_, error)] = fuse_folder(find_pairs(tmp_path), tmp_path / "out", Visible(), depth=8 * dtype().itemsize)
    assert error is None
    with tifffile.TiffFile(tmp_path / "map_vi.tif") as source, tifffile.TiffFile(tmp_path / "out/map.tif") as result:
        assert result.geotiff_metadata == source.geotiff_metadata
        assert result.geotiff_metadata["ProjectedCSTypeGeoKey"] == 32631
        assert [result.pages.first.tags[tag].dtype for tag, *_ in GEOTIFF] == [12, 12, 3, 12, 2]
        np.testing.assert_array_equal(result.asarray(), PIXELS)


def test_a_turned_geotiff_is_never_misplaced(tmp_path):
    source, output = tmp_path / "a.tif", tmp_path / "out.tif"
    tifffile.imwrite(source, PIXELS[..., 0], extratags=[*GEOTIFF, (Base.Orientation, "H", 1, 3)])
    with pytest.raises(InputError, match="strip_metadata=True"):
        fuse_file(source, source, output, Visible())
    fuse_file(source, source, output, Visible(), strip_metadata=True)
    with tifffile.TiffFile(output) as result:
        assert not result.is_geotiff
