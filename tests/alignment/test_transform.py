import json
from pathlib import Path

import numpy as np
import pytest

from pyfuse.alignment import Alignment, transform
from pyfuse.alignment.transform import project, resizing
from pyfuse.errors import InputError

FIXTURE = Path(__file__).with_name("format1.json")
MATRIX = np.array([[6, -0.25, 90.5], [0.25, 6, 50], [0.0001, 0, 1]])


@pytest.fixture
def rig():
    return Alignment(MATRIX, (80, 60), (640, 480))


def spot(shape, x, y, radius):
    rows, columns = np.indices(shape)
    return np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / radius**2).astype(np.float32)


def centroid(picture):
    return [(index * picture).sum() / picture.sum() for index in np.indices(picture.shape)[::-1]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1_opens_however_windows_saves_it(tmp_path, encoding):
    (tmp_path / "rig.json").write_text(FIXTURE.read_text(), encoding, newline="\r\n")
    loaded = Alignment.load(tmp_path / "rig.json")
    assert (loaded.matrix.tolist(), loaded.ir_size, loaded.vi_size) == (MATRIX.tolist(), (80, 60), (640, 480))


def test_whole_sizes_may_be_written_as_floats(tmp_path):
    (tmp_path / "rig.json").write_text(FIXTURE.read_text().replace("[80, 60]", "[80.0, 60.0]"))
    assert repr(Alignment.load(tmp_path / "rig.json")) == repr(Alignment.load(FIXTURE))


def test_saving_writes_format_1(tmp_path, rig):
    rig.save(tmp_path / "rig.json")
    saved = json.loads((tmp_path / "rig.json").read_text())
    assert saved == json.loads(FIXTURE.read_text()) | {"mark": saved["mark"]}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 2}, "format 2"),
        ({"matrix": [[1, 0], [0, 1]]}, "three rows"),
        ({"matrix": [[1, 1, 0], [1, 1, 0], [0, 0, 1]]}, "flattens"),
        ({"matrix": [[1, 0, 0], [0, 1, 0], [-0.1, 0, 1]]}, "folds"),
        ({"matrix": [[float("nan")] * 3] * 3}, "NaN"),
        ({"ir_size": [80, 0]}, "ir_size"),
        ({"ir_size": [80.5, 60]}, "whole pixels"),
        ({"vi_size": "64"}, "vi_size"),
        (b"{}", "'format' is missing"),
        (b"[]", "not the JSON"),
        (b"\x89PNG", "not the JSON"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, change, cause):
    text = change if isinstance(change, bytes) else json.dumps(json.loads(FIXTURE.read_text()) | change).encode()
    (tmp_path / "rig.json").write_bytes(text)
    with pytest.raises(InputError, match=rf"rig\.json: .*{cause}"):
        Alignment.load(tmp_path / "rig.json")


@pytest.mark.parametrize(("ir_scale", "vi_scale"), [(1, 1), (2, 0.5), (4, 0.25), (3, 0.5)])
def test_a_spot_lands_where_the_matrix_says_at_any_resolution(rig, ir_scale, vi_scale):
    ir = spot((60 * ir_scale, 80 * ir_scale), 30.5 * ir_scale - 0.5, 20.5 * ir_scale - 0.5, 2 * ir_scale)
    warped, _ = rig.warp(ir, (int(480 * vi_scale), int(640 * vi_scale), 3))
    expected = (project(MATRIX, np.array([[30, 20]]))[0] + 0.5) * vi_scale - 0.5
    assert centroid(warped) == pytest.approx(expected, abs=0.05)


def test_another_aspect_ratio_is_refused(rig):
    with pytest.raises(InputError, match=r"visible pictures of 640x480, and 640x360"):
        rig.warp(np.zeros((60, 80)), (360, 640))


def test_the_same_view_is_unchanged_and_wholly_covered():
    ir = np.random.default_rng(0).random((30, 40), np.float32)
    warped, coverage = Alignment(np.eye(3), (40, 30), (40, 30)).warp(ir, ir.shape)
    np.testing.assert_allclose(warped, ir, atol=1e-4)
    assert (coverage == 1).all()


def test_the_overlap_ends_without_an_edge(rig):
    warped, coverage = rig.warp(np.full((60, 80), 0.7, np.float32), (480, 640))
    np.testing.assert_allclose(warped, 0.7)
    assert coverage[110:360, 135:495].min() == 1
    assert coverage[:46].max() == coverage[:, :70].max() == 0
    assert max(np.abs(np.diff(coverage, axis=axis)).max() for axis in (0, 1)) < 0.06


def test_shrinking_does_not_alias():
    stripes = np.tile(np.float32([0, 1]), (300, 200))
    warped, _ = Alignment(resizing((400, 300), (92, 69)), (400, 300), (92, 69)).warp(stripes, (69, 92))
    assert np.abs(warped[:, 2:-2] - 0.5).max() < 0.02


def test_bands_that_are_not_kept_give_the_same_result(rig, monkeypatch):
    ir = spot((60, 80), 30, 20, 9)
    for scratch in rig.warp(ir, (480, 640)):
        scratch[:] = -1  # callers may reuse what they get
    whole = rig.warp(ir, (480, 640))
    monkeypatch.setattr(transform, "_KEPT_PIXELS", 0)
    monkeypatch.setattr(transform, "_BAND_PIXELS", 640 * 37)
    np.testing.assert_allclose(Alignment.load(FIXTURE).warp(ir, (480, 640)), whole, atol=1e-6)
