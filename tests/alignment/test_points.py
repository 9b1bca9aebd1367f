import numpy as np
import pytest

from pyfuse.alignment import alignment_from_points
from pyfuse.alignment.points import read_points
from pyfuse.alignment.transform import project
from pyfuse.errors import InputError
from tests.alignment.scenes import IR_SIZE, TRUTH, VI_SIZE

PLACES = np.array([[10, 12], [150, 105], [140, 15], [20, 100], [80, 50], [100, 90]])
STRETCHED = TRUTH @ np.diag([1, 0.85, 1])
TILTED = np.array([[1, 0, 0], [0, 1, 0], [1e-3, 0, 1]]) @ TRUTH


def matched(matrix, places=PLACES):
    return np.hstack([places, project(matrix, places)])


@pytest.mark.parametrize(
    ("truth", "count", "kind"),
    [
        (TRUTH, 2, "auto"),
        (STRETCHED, 3, "affine"),
        (STRETCHED, 4, "auto"),
        (TILTED, 4, "homography"),
        (TILTED, 6, "auto"),
    ],
)
def test_enough_points_give_the_transform(truth, count, kind):
    found = alignment_from_points(matched(truth)[:count], IR_SIZE, VI_SIZE, kind)
    np.testing.assert_allclose(found.matrix, truth / truth[2, 2], atol=1e-8)


def test_shaky_points_still_give_a_similarity():
    points = matched(TRUTH) + np.random.default_rng(0).uniform(-0.4, 0.4, (6, 4))
    (a, b, _), (c, d, _), last = alignment_from_points(points, IR_SIZE, VI_SIZE).matrix
    assert [a, b, *last] == pytest.approx([d, -c, 0, 0, 1])


@pytest.mark.parametrize(
    ("points", "kind", "cause"),
    [
        (matched(TRUTH)[:1], "auto", "2 or more"),
        (matched(TRUTH)[:3], "homography", "4 or more"),
        (matched(TRUTH, np.arange(10, 90, 10).reshape(4, 2)), "affine", "spread"),
        (matched(TRUTH) + np.outer(np.arange(6) == 4, [0, 0, 50, 0]), "auto", "disagree: point 5"),
        (matched(STRETCHED @ np.diag([1, 0.7, 1]))[:3], "auto", "disagree"),
        (matched(TRUTH)[:, [2, 3, 0, 1]], "auto", "outside the 160x120 infrared"),
        (matched(TRUTH) / 320, "auto", "fractions"),
        ([[10, 10, 50, 50], [90, 90, 50, 50]], "auto", "flattens|spread"),
        ([[10, 10, 1.2, 1.1], [150, 100, 3.4, 2.6]], "auto", "visible points lie within 2.7 pixels .* thousands"),
        ([[10, 10, 1.2, 20], [150, 10, 3.4, 20], [10, 100, 1.2, 200]], "affine", "scale of 2 x 0.0157"),
    ],
)
def test_bad_points_are_explained(points, kind, cause):
    with pytest.raises(InputError, match=cause):
        alignment_from_points(points, IR_SIZE, VI_SIZE, kind)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("1,2.5,3,4\n5,6,7,8", "utf-8"),
        ("ir_x,ir_y,vi_x,vi_y\r\n1, 2.5, 3, 4\r\n\r\n5,6,7,8\r\n,,,\r\n", "utf-8-sig"),
        ("sep=;\nIR x;IR y;Vis x;Vis y\n1;2,5;3;4\n5;6;7;8\n", "utf-8"),
        ("1\t2.5\t3\t4\r\n5\t6\t7\t8\r\n", "utf-16"),
        ("# by hand\n  1  2.5  3  4\n  5    6  7  8\n", "utf-8"),
        ('Rig 2\nname,x_rgb,y_rgb,Thermal X (px),Thermal Y (px)\n"Tür, left",3,4,1,"2,5"\n#2,7,8,5,6\n', "cp1252"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    (tmp_path / "p.csv").write_bytes(text.encode(encoding))
    assert read_points(tmp_path / "p.csv").tolist() == [[1, 2.5, 3, 4], [5, 6, 7, 8]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no points"),
        ("ir_x,ir_y,vi_x,vi_y\n", "no points"),
        ("ir_x,ir_y,vi_x\n1,2,3\n", "no column is named vi_y"),
        ("1,2,3,4\n#N/A,6,7,8\n", "line 2: .*#N/A"),
        ("1,2,3,4\n5,6,7\n", "line 2: expected a number"),
        ("1,2,3,4\n5,6,nan,8\n", "line 2: .*'nan'"),
        ('10,20,"1,234",40\n', "line 1: 1,234 is ambiguous; write 1234 or 1.2340"),
        ("10;20;30;40\n500;400;1.200;900\n", "line 2: 1.200 is ambiguous; write 1200 or 1.2000"),
        ("10.5;20;30;40\n500;400;12.200;900\n", "line 2: 12.200 is ambiguous"),
        ("0,1,2,3,4\n1,5,6,7,8\n", "line 1: has more than"),
        ("x1,y1,x2,y2\n1,2,3,4\n", "'x1'.*ir_x,ir_y,vi_x,vi_y"),
        ("ir_x,ir_y,vi_x,vi_y,ir_x\n1,2,3,4,5\n", "two columns"),
        pytest.param("1,2,3,4\n" * 20000, "too large", id="huge"),
    ],
)
def test_a_bad_table_is_named_with_the_cause(tmp_path, text, cause):
    (tmp_path / "p.csv").write_text(text)
    with pytest.raises(InputError, match=rf"p\.csv: .*{cause}"):
        read_points(tmp_path / "p.csv")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("10,5;20;1.200;40", 1200),
        ('10.5,20,"1,200",40', 1200),
        ("10;20;1.200,5;40", 1200.5),
        ('10,20,"1,200.5",40', 1200.5),
        ("10;20;1'200;40", 1200),
        ("10;20;1\N{NARROW NO-BREAK SPACE}200,5;40", 1200.5),
        ("10.000,20.250,1.200,40.125", 1.2),
        ("10,000;20,250;1,200;40,125", 1.2),
        ("10,20,5.200,40", 5.2),
    ],
)
def test_the_other_numbers_and_the_sizes_tell_thousands_from_decimals(tmp_path, text, value):
    (tmp_path / "p.csv").write_text(text, encoding="utf-8")
    assert read_points(tmp_path / "p.csv", (640, 512, 4000, 3000))[0, 2] == value
