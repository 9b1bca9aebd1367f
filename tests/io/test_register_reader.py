"""A made-up camera, added from outside as a user would add it."""

import struct
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pyfuse
from pyfuse.alignment import read_registered
from pyfuse.cli import main
from pyfuse.errors import InputError
from pyfuse.io import (
    Picture,
    find_pairs,
    load_infrared,
    load_pair,
    load_visible,
    read,
    read_visible,
    register_reader,
    write_image,
)

Y, X = np.mgrid[:24, :32]
DEGREES = np.float32(20 + X / 2 + 3 * np.sin(Y))
PHOTO = np.dstack([7 * X, 9 * Y, 200 - X]).astype(np.uint8)
MOVED = [[1, 0, 8], [0, 1, 0], [0, 0, 1]]


@pytest.fixture(autouse=True)
def toy_camera(tmp_path, monkeypatch, unregister):
    """Registers .heat, a grid of degrees, and .duo, a whole pair. Gives the paths that the first has decoded."""
    monkeypatch.chdir(tmp_path)
    decoded = []

    @register_reader(".heat", detect=b"HEAT", size=lambda path: struct.unpack_from("<HH", path.read_bytes(), 4))
    def read_heat(path):
        decoded.append(path)
        grid = np.frombuffer(path.read_bytes(), "<f4", offset=8).reshape(24, 32)
        return Picture(grid, unit="degrees", valid=grid > -273)

    @register_reader(".DUO", pair=True)
    def read_duo(path):
        with np.load(path) as stored:
            return stored["ir"], stored["vi"], stored["placement"]

    return decoded


def heat(name, grid=DEGREES):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(b"HEAT" + struct.pack("<HH", 32, 24) + grid.tobytes())
    return name


def duo(name):
    Path(name).parent.mkdir(exist_ok=True)
    with Path(name).open("wb") as file:
        np.savez(file, ir=DEGREES, vi=PHOTO, placement=MOVED)
    return name


def run(*args):
    with pytest.raises(SystemExit) as stop:
        main(list(args))
    return stop.value.code


def test_a_picture_has_its_unit_and_mask_under_any_name():
    picture = load_infrared(heat("a.png", np.where(X < 2, -9999, DEGREES)))
    assert (picture.name, picture.unit) == ("a.png", "degrees")
    assert_array_equal(picture.valid, X >= 2)
    assert_array_equal(picture.pixels, np.where(X < 2, np.nan, DEGREES))


def test_a_pair_is_placed_and_each_side_reads_alone():
    pair = read_registered(duo("a.duo"))
    assert_allclose(pair.ir[:, 8:], load_infrared("a.duo").scaled()[:, :-8], atol=1e-4)
    assert (pair.coverage[:, :7].max(), pair.coverage[:, 12:].min()) == (0, 1)
    assert_allclose(read_visible("a.duo"), PHOTO / 255, atol=1e-6)


def test_a_folder_of_both_formats_is_fused():
    heat("set/a_ir.heat")
    write_image("set/a_vi.png", PHOTO)
    duo("set/b.duo")
    assert run("fuse", "set", "-o", "out", "-m", "bcmfifuse-lite") == 0
    for name, sources in {"a": (DEGREES, PHOTO), "b": ("set/b.duo", None)}.items():
        assert_array_equal(load_visible(f"out/{name}.png").pixels, pyfuse.fuse(*sources, "bcmfifuse-lite"))


@pytest.mark.parametrize(
    "command",
    [
        "align ir vi -o rig.json --points points.csv",
        "fuse ir vi -o fused.mp4 -m max",
        "eval ir vi -m max --metrics EN",
        "train ir vi -o run --preset plain --steps 1 --batch 1 --crop 16",
    ],
)
def test_every_command_reads_the_format_in_its_own_unit(capsys, command):
    for name in "ab":
        heat(f"ir/{name}.heat")
        write_image(f"vi/{name}.png", PHOTO)
    Path("points.csv").write_text("2,2,2,2\n20,15,20,15\n")
    assert run(*command.split(), "--window", "0", "1") == 1
    assert "a.heat: the window of 0 to 1 is far below" in capsys.readouterr().err
    assert run(*command.split(), "--window", "20", "40") == 0


def test_only_its_own_files_count_as_a_plugins():
    write_image("b.png", PHOTO)
    assert [read.read_by_plugin(Path(name)) for name in (heat("a.heat"), duo("a.duo"), "b.png")] == [True, True, False]


def test_headers_are_checked_before_anything_is_decoded(toy_camera, capsys):
    assert run("fuse", heat("a.heat"), "-o", "out.png") == 1
    assert run("align", "a.heat", duo("a.duo"), "-o", "rig.json", "--max-megapixels", "0.0005") == 1
    assert capsys.readouterr().err.splitlines() == [
        "error: a.heat: is a file with one picture, so the visible file must follow it; "
        "if its reader returns (ir, vi), give register_reader pair=True",
        "error: a.heat: larger than the limit of 0.0005 megapixels; --max-megapixels raises it",
    ]
    assert [note.subject for note in find_pairs(".").problems] == [Path("a.heat")]
    assert toy_camera == []


def test_without_a_size_the_limit_applies_after_decoding():
    with pytest.raises(InputError, match=r"a\.duo: larger than the limit"):
        load_pair(duo("a.duo"), max_megapixels=0.0005)


def test_a_reader_may_take_some_files_of_a_known_format():
    register_reader(".png", detect=lambda path: path.stem == "raw")(lambda path: DEGREES)
    for name in ("raw.png", "plain.png"):
        write_image(name, PHOTO[..., 0])
    assert [load_infrared(name).unit for name in ("raw.png", "plain.png")] == ["counts", "levels"]


@pytest.mark.parametrize(
    ("pair", "decode", "cause"),
    [
        (False, lambda path: struct.unpack("<H", b""), "cannot be decoded: struct.error: unpack requires"),
        (False, lambda path: {}["width"], "cannot be decoded: KeyError: 'width'"),
        (False, lambda path: np.load("gains.npy"), r"FileNotFoundError: .*gains\.npy"),
        (False, lambda path: (DEGREES, PHOTO), "not a tuple; .* pair=True"),
        (False, lambda path: None, "must be an array, not NoneType"),
        (False, lambda path: PHOTO.T, "expected a shape"),
        (False, lambda path: Picture(DEGREES, "kelvin"), "not 'kelvin'"),
        (False, lambda path: Picture(DEGREES, "levels"), "must state `white`"),
        (False, lambda path: Picture(DEGREES, valid=X), "must be a boolean array"),
        (False, lambda path: Picture(DEGREES, valid=[[True]]), "must be a boolean array"),
        (True, lambda path: DEGREES, r"must return \(ir, vi\)"),
        (True, lambda path: (DEGREES, PHOTO, [1, 2]), "three rows"),
    ],
)
def test_a_readers_mistake_is_named_with_the_file(pair, decode, cause):
    register_reader(".bad", pair=pair)(decode)
    Path("a.bad").touch()
    with pytest.raises(InputError, match=rf"^a\.bad: .*{cause}"):
        read_registered("a.bad", None if pair else PHOTO)


def test_a_folder_whose_reader_lacks_pair_is_told_of_it():
    heat("set/a.heat")
    with pytest.raises(InputError, match=r"no pairs found .* pair=True"):
        find_pairs("set")


def test_text_as_detect_is_refused_since_it_would_match_every_file():
    with pytest.raises(InputError, match="detect must be bytes"):
        register_reader(".toy", detect="TOY")


@pytest.mark.parametrize("command", ["ir vi -o out", "ir vi -o out.mp4", "ir -o out", "ir/a.toy vi/a.png -o out.png"])
def test_a_forgotten_plugin_is_named(capsys, command):
    write_image("vi/a.png", PHOTO)
    for name in ("a.toy", "a.txt", "b.txt", ".a.swp", ".b.swp"):
        heat(f"ir/{name}")
        Path("ir", name).write_text("7")
    assert run("fuse", *command.split()) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert ".toy" in line and "--plugin" in line


def test_a_plugin_may_follow_the_command():
    Path("toy_camera.py").write_text(
        "import numpy as np, pyfuse.io\n"
        "pyfuse.io.register_reader('.toy')(lambda path: np.full((24, 32), int(path.read_text()), np.uint8))"
    )
    Path("a.toy").write_text("7")
    write_image("a.png", np.zeros((24, 32), np.uint8))
    assert run("fuse", "a.toy", "a.png", "-o", "out.png", "-m", "max", "--plugin", "toy_camera.py") == 0
    assert_array_equal(load_visible("out.png").pixels, 7)


@pytest.mark.parametrize("suffixes", [(), ("toy",), (".tar.gz",), (print,)])
def test_suffixes_that_no_search_would_find_are_refused(suffixes):
    with pytest.raises(InputError, match="expected suffixes"):
        register_reader(*suffixes)
