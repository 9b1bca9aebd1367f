from itertools import repeat

import numpy as np
import pytest

from pyfuse.alignment import estimate, estimate_alignment
from pyfuse.alignment.transform import corner_distance, project, resizing, turning
from pyfuse.errors import InputError
from pyfuse.io import read_infrared, read_visible, write_image
from tests.alignment.scenes import IR_SIZE, TRUTH, VI_SIZE, scene

WIDER = turning(VI_SIZE, -4, 1.8) @ resizing(IR_SIZE, VI_SIZE)
TILTED = np.array([[1, 0, 0], [0, 1, 0], [2e-4, 1e-4, 1]]) @ TRUTH


@pytest.mark.parametrize(
    ("truth", "kind", "slack"), [(TRUTH, "auto", 0.5), (WIDER, "similarity", 1.5), (TILTED, "homography", 1.5)]
)
def test_a_known_transform_is_found(truth, kind, slack):
    found = estimate_alignment([scene(0, truth)], kind)
    assert (found.ir_size, found.vi_size) == (IR_SIZE, VI_SIZE)
    assert corner_distance(found.matrix, truth, IR_SIZE) < slack
    if kind != "homography":
        (a, b, _), (c, d, _), last = found.matrix
        assert [a, b, *last] == pytest.approx([d, -c, 0, 0, 1])


def test_a_stretched_picture_is_not_forced_into_a_similarity():
    truth = TRUTH @ resizing((160, 108), IR_SIZE)
    pair = scene(1, truth, (160, 108))
    assert corner_distance(estimate_alignment([pair]).matrix, truth, (160, 108)) < 1
    with pytest.raises(InputError, match="kind='affine'"):
        estimate_alignment([pair], "similarity")


def framed(picture):
    height, width = picture.shape
    inside = np.zeros_like(picture)
    inside[height // 8 : -height // 8, width // 8 : -width // 8] = 1
    return picture * inside


def stamped(picture):
    zoom = len(picture) // 120
    logo = np.kron(np.random.default_rng(0).integers(0, 2, (4, 8)), np.ones((3 * zoom, 3 * zoom)))
    picture[6 * zoom : 18 * zoom, 6 * zoom : 30 * zoom] = logo
    return picture


@pytest.mark.parametrize("shared", [np.asarray, framed, stamped, np.zeros_like])
def test_unrelated_pictures_are_refused_whatever_their_cameras_add(shared):
    with pytest.raises(InputError, match=r"no trustworthy.*matching points"):
        estimate_alignment([(shared(scene(2)[0]), shared(scene(3)[1]))])


def test_repeating_an_unrelated_pair_is_no_evidence():
    with pytest.raises(InputError, match=r"no trustworthy.*matching points"):
        estimate_alignment(repeat((scene(2)[0], scene(3)[1]), 4), "similarity")


def test_pairs_too_noisy_alone_are_aligned_together():
    random = np.random.default_rng(0)
    pairs = [(ir + random.normal(0, 0.75, ir.shape), vi) for ir, vi in map(scene, range(8))]
    with pytest.raises(InputError, match=r"no trustworthy.*matching points"):
        estimate_alignment(pairs[:1], "similarity")
    assert corner_distance(estimate_alignment(pairs, "similarity").matrix, TRUTH, IR_SIZE) < 3


def test_an_endless_stream_is_cut_short_and_left_unchanged(monkeypatch):
    monkeypatch.setattr(estimate, "MOST_PAIRS", 2)
    ir, vi = scene(0)
    pair = ir, framed(vi)
    assert corner_distance(estimate_alignment(repeat(pair), "similarity").matrix, TRUTH, IR_SIZE) < 1
    np.testing.assert_array_equal(pair[1], framed(vi))


@pytest.mark.parametrize(
    ("shapes", "kind", "cause"),
    [
        ([], "auto", "no pairs"),
        ([(8, 8)], "auto", "8x8, too small"),
        ([(20, 900)], "auto", "narrow"),
        ([(60, 80), (80, 60)], "auto", "one rig"),
        ([(60, 80)], "rigid", "not 'rigid'"),
    ],
)
def test_unusable_input_is_explained(shapes, kind, cause):
    with pytest.raises(InputError, match=cause):
        estimate_alignment([(np.ones(shape), np.ones((60, 80))) for shape in shapes], kind)


@pytest.mark.parametrize(
    ("name", "landmarks"),
    [
        ("unregistered/pipe", [(10, 41.5, 115, 318), (59.5, 19.5, 451, 166), (71.5, 33.5, 527, 258)]),
        ("unregistered/mug", [(57, 248, 182, 420), (190, 165, 370, 310), (49, 113, 172, 238)]),
        ("two_sizes/FLIR_08954", [(0, 0, 1, 1), (500, 300, 1405, 937)]),
    ],
)
def test_real_cameras_are_aligned(data, name, landmarks):
    ir, vi = (next((data / "wild").glob(f"{name}_{side}.*")) for side in ("ir", "vi"))
    found, landmarks = estimate_alignment([(read_infrared(ir), read_visible(vi))]), np.array(landmarks)
    np.testing.assert_allclose(project(found.matrix, landmarks[:, :2]), landmarks[:, 2:], atol=12)


def test_pairs_may_be_paths_or_a_folder(tmp_path):
    paths = tmp_path / "a_ir.png", tmp_path / "a_vi.png"
    for path, picture in zip(paths, scene(0), strict=True):
        write_image(path, np.uint8(picture.clip(0, 1) * 255))
    for pairs in ([paths], str(tmp_path)):
        assert corner_distance(estimate_alignment(pairs, "similarity").matrix, TRUTH, IR_SIZE) < 0.5
