import os

import pytest
from PIL import ExifTags, Image

from pyfuse.errors import InputError
from pyfuse.io import find_pairs
from pyfuse.io.listing import in_natural_order
from pyfuse.io.pair_names import check_sides
from pyfuse.io.pairing import find_results


def touch(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def found(root, pairing):
    return [f"{p.name} {p.ir.relative_to(root)} {p.vi.relative_to(root)}" for p in pairing.pairs]


@pytest.mark.parametrize(
    ("name", "ir", "vi", "others"),
    [
        ("1", "Ir/1.png", "Vis/1.png", "Annotation/1.xml"),
        ("train/1", "train/ir/1.png", "train/vi/1.png", "train/Segmentation_labels/1.png"),
        ("train/1", "infrared/train/1.jpg", "visible/train/1.jpg", ""),
        ("1", "cropinfrared/1.jpg", "crop_LR_visible/1.jpg", "infrared/1.jpg crop_HR_visible/1.jpg"),
        ("car", "IR/car.jpg", "VI/car.jpg", "IR/.DS_Store IR/._car.jpg VI/Thumbs.db"),
        ("1", "IR1.png", "VIS1.png", "fused/1.png"),
        ("Vista", "ir/vista_IR.TIF", "vi/Vista-vis.jpg", "teaser.png"),
        ("ir_1", "ir/ir_1.png", "vi/ir_1.png", ""),
        ("stair", "ir/stair.png", "vi/stair_rgb.png", ""),
        ("street", "street/ir.png", "street/vis.png", ""),
        ("caf\u00e9", "ir/cafe\u0301.png", "vi/caf\u00e9.png", ""),
        ("roof_07", "roof_ir_07.png", "roof_RGB_07.jpg", "._roof_ir_07.png @eaDir/a_ir.png __MACOSX/ir/1.png"),
        ("thermal_survey", "thermal_survey_ir.png", "thermal_survey_vis.png", ""),
        ("roof", "roof_T.JPG", "roof_W.JPG", ""),
        ("DJI_0001", "DJI_0001_T.JPG", "DJI_0001_W.JPG", "DJI_0001_Z.JPG DJI_0001_S.JPG DJI_0001_T.MP4"),
        ("DJI_0001", "thermal/DJI_0001_T.tif", "rgb/DJI_0001.jpg", ""),
        ("DJI_0001_T", "ir/DJI_0001_T.JPG", "vi/DJI_0001_T.JPG", ""),
        ("DJI_0001", "DJI_0001_THRM.JPG", "DJI_0001_ZOOM.JPG", ""),
        ("DJI_20240101000000_0001_p1", "DJI_20231231235959_0001_T_p1.JPG", "DJI_20240101000000_0001_V_p1.JPG", ""),
    ],
)
def test_layouts(tmp_path, name, ir, vi, others):
    touch(tmp_path, f"{ir} {vi} {others}")
    pairing = find_pairs(tmp_path)
    assert found(tmp_path, pairing) == [f"{name} {ir} {vi}"]
    assert not pairing.problems


@pytest.mark.parametrize("pattern", ["{split}/{side}/1.png", "{side}/{split}/1.png", "{split}/{side}_1.png"])
def test_training_never_gets_the_test_split(tmp_path, pattern):
    def add(split):
        touch(tmp_path, " ".join(pattern.format(split=split, side=side) for side in ("ir", "vi")))

    add("Test")
    with pytest.raises(InputError, match="no pairs found for the split 'train'"):
        find_pairs(tmp_path, split="train")
    add("train")
    assert [pair.name for pair in find_pairs(tmp_path, split="train").pairs] == ["train/1"]
    assert [pair.name for pair in find_pairs(tmp_path).pairs] == ["Test/1", "train/1"]


def test_pictures_outside_split_folders_serve_for_training(tmp_path):
    touch(tmp_path, "a/1.png b/1.png a/test/2.png b/test/2.png")
    pairing = find_pairs(tmp_path / "a", tmp_path / "b", split="train")
    assert found(tmp_path, pairing) == ["1 a/1.png b/1.png"]


def test_a_missing_file_shifts_nothing_and_problems_are_named(tmp_path):
    touch(tmp_path, "a/1.png a/2.png a/x/2.png a/4.png a/4.jpg b/2.png b/x/2.png b/3.png b/4.png")
    pairing = find_pairs(tmp_path / "a", tmp_path / "b")
    assert found(tmp_path, pairing) == ["2 a/2.png b/2.png", "x/2 a/x/2.png b/x/2.png"]
    assert [line.replace(f"{tmp_path}/", "") for line in pairing.problems] == [
        "a/4.jpg, a/4.png, b/4.png: ambiguous, since more than two files share a name",
        "a/1.png: no visible picture has a matching name",
        "b/3.png: no infrared picture has a matching name",
    ]


def test_one_folder_given_twice_never_pairs_a_file_with_itself(tmp_path):
    touch(tmp_path, "a_ir.png a_vi.png b.png")
    pairing = find_pairs(tmp_path, tmp_path)
    assert found(tmp_path, pairing) == ["a a_ir.png a_vi.png"]
    assert "b.png: the name does not tell" in pairing.problems[0]


def test_nested_folders_and_link_loops_are_listed_once(tmp_path):
    touch(tmp_path, "1.png heat/1.png")
    (tmp_path / "heat/loop").symlink_to(tmp_path)
    pairing = find_pairs(tmp_path / "heat", tmp_path)
    assert (found(tmp_path, pairing), pairing.problems) == (["1 heat/1.png 1.png"], [])


def test_nothing_to_pair(tmp_path):
    with pytest.raises(InputError, match="no pairs found"):
        find_pairs(tmp_path)
    with pytest.raises(InputError, match="absent: no such folder"):
        find_pairs(tmp_path, tmp_path / "absent")


def test_real_data(data):
    assert len(find_pairs(data, split="train").pairs) == len(list((data / "train/ir").iterdir()))
    assert len(find_pairs(data / "test").pairs) == len(list(data.glob("test/*/ir/*")))


def test_wild_folders_are_paired_or_named(data):
    pairing = find_pairs(data / "wild")
    assert [pair.name for pair in pairing.pairs] == [
        "bmp/bench",
        "false_colour/ax8",
        "four_channel/01234N",
        *(f"sequence/0000{n}" for n in range(1, 6)),
        "two_sizes/FLIR_08954",
        "unregistered/mug",
        "unregistered/pipe",
        "wrong_extension/street",
    ]
    assert [note.subject for note in pairing.passed_over] == [data / "wild/16bit/bird.png"]


@pytest.mark.parametrize(
    "names",
    [
        "1_ir2.png 12_vis.png",
        "ir/Ma\u00dfe.png vi/Masse.png",
        "day/a_ir.png night/a_vis.png",
        "ir/1.png thermal/1.png vi/1.png",
        "ir_a_ir.png ir_a_vis.png vis_a_ir.png",
        "DJI_0001_W.JPG DJI_0002_T.JPG DJI_0003_W.JPG DJI_0004_T.JPG",
        "DJI_0001_T.JPG DJI_0001_T.tif DJI_0001_W.JPG",
        "DJI_0001_T.JPG DJI_0001_Z.JPG DJI_0002_W.JPG",
        "DJI_20230815103012_0001_T.JPG DJI_20230815113012_0001_W.JPG",
        "DJI_20230815103012_0001_T.JPG DJI_20230815103012_0002_W.JPG",
        "DJI_99999999999999_0001_T.JPG DJI_88888888888888_0001_W.JPG",
        "ir/DJI_0001_W.JPG vi/DJI_0001_T.JPG",
    ],
)
def test_doubtful_files_are_named_and_never_paired(tmp_path, names):
    touch(tmp_path, f"sure/ir.png sure/vi.png {' '.join(f'set/{name}' for name in names.split())}")
    pairing = find_pairs(tmp_path)
    assert [pair.name for pair in pairing.pairs] == ["sure"]
    assert all(name in "".join(pairing.problems + pairing.passed_over) for name in names.split())


def test_one_side_folder_hides_no_other_folder(tmp_path):
    touch(tmp_path, "thermal/1.png day/a_ir.png day/a_vi.png holiday/1.jpg holiday/2.jpg")
    pairing = find_pairs(tmp_path)
    assert found(tmp_path, pairing) == ["day/a day/a_ir.png day/a_vi.png"]
    assert [line.replace(f"{tmp_path}/", "") for line in pairing.problems + pairing.passed_over] == [
        "thermal/1.png: no visible picture has a matching name",
        "holiday/1.jpg: the name does not tell infrared from visible, nor does any other in its folder",
    ]


def test_one_result_never_serves_two_pairs(tmp_path):
    touch(tmp_path, "ir/a.png vi/a.png ir/a_ir.png vi/a_vis.png out/a.png out/a_vis.png")
    assert list(find_results(tmp_path / "out", find_pairs(tmp_path).pairs).values()) == [
        [],
        [tmp_path / "out/a_vis.png"],
    ]


def photograph(folder, **seconds):
    for name, second in seconds.items():
        exif = Image.Exif()
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = f"2023:08:15 10:30:{second:02}"
        Image.new("L", (1, 1)).save(folder / f"{name}.JPG", exif=exif)


@pytest.mark.parametrize(("first", "second"), ["WT", "TW"])
def test_a_camera_that_numbers_files_is_paired_by_capture_time(tmp_path, first, second):
    times = {1: 0, 2: 1, 3: 5, 4: 5, 6: 9, 7: 12, 8: 12}
    photograph(tmp_path, **{f"DJI_000{n}_{first if n % 2 else second}": time for n, time in times.items()})
    pairing = find_pairs(tmp_path)
    assert [sorted(path.stem[7] for path in pair[1:]) for pair in pairing.pairs] == [["1", "2"], ["3", "4"], ["7", "8"]]
    assert ["DJI_0006" in problem for problem in pairing.problems] == [True]


def test_equal_numbers_of_two_flights_are_not_a_pair(tmp_path):
    photograph(tmp_path, DJI_0001_T=0, DJI_0001_W=1, DJI_0002_T=5, DJI_0002_W=50)
    pairing = find_pairs(tmp_path)
    assert ([pair.name for pair in pairing.pairs], len(pairing.problems)) == (["DJI_0001"], 2)


@pytest.mark.parametrize(
    ("ir", "vi"),
    [
        ("ir", "vi"),
        ("LLVIP/infrared/train", "LLVIP/visible/train"),
        ("/mnt/a/Ir/1.png", "/mnt/b/Vis/1.png"),
        ("thermal_8_bit", "RGB"),
        ("images_thermal_val", "images_rgb_val"),
        ("cropinfrared", "crop_LR_visible"),
        ("thermalImages", "rgbImages"),
        ("IR1.png", "VIS1.png"),
        ("smoke_ir.mp4", "smoke_vi.mkv"),
        ("smoke.ir.mp4", "smoke.rgb.mp4"),
        ("thermal_survey_ir.png", "thermal_survey_vis.png"),
        ("visual/ir_a_ir.png", "visual/ir_a_vis.png"),
        ("DJI_0001_T.JPG", "DJI_0001_Z.JPG"),
        ("roof_T.JPG", "roof_W.JPG"),
        ("roof_ir.png", "roof.jpg"),
        ("heat/roof_ir.png", "photos/roof.jpg"),
        ("roof_thermal/1.png", "roof/1.png"),
    ],
)
def test_names_that_tell_the_sides_must_come_in_order(ir, vi):
    check_sides(ir, vi)
    with pytest.raises(InputError, match="give the infrared first"):
        check_sides(vi, ir)


@pytest.mark.parametrize(
    "names",
    [
        "visual_inspection/heat.png thermal_report/photo.png",
        "vista.png stair.png",
        "rgb/ir.png thermal/vi.png",
        "thermal_rgb.png photo.png",
        "scan_vis.png scan.png",
        "heat ir",
        "lwir ir",
        "lens.png lens_inf.png",
        "1.png ir/1.png",
        "/data/survey/heat.tif /work/thermal_survey/photo.jpg",
        "/mnt/roof/1.tif /home/roof-thermal/photos/1.jpg",
        "heat/1.png heat/ir/1.png",
        "vi/1.png vi/1.png",
    ],
)
def test_names_that_only_hint_at_a_side_pass(names):
    check_sides(*names.split())


@pytest.mark.parametrize("names", ["vi/1.png ir/1.png", "a/1_vis.png b/1_ir.png"])
def test_swapped_folders_are_refused(tmp_path, names):
    touch(tmp_path, names)
    with pytest.raises(InputError, match="give the infrared first"):
        find_pairs(*((tmp_path / name).parent for name in names.split()))


def test_folders_beside_the_two_sides_are_paired_or_named(tmp_path):
    paired = "ir/1.png vi/1.png night/ir/1.png night/vi/1.png more/dusk/2_ir.png more/dusk/2_vi.png"
    others = "fog/ir/1.png labels/ir/1.png fused/1.png teaser.png more/3.png extra/a/1.png"
    touch(tmp_path, f"{paired} {others} labels/vi/1.png extra/b/1.png")
    pairing = find_pairs(tmp_path)
    assert ([pair.name for pair in pairing.pairs], pairing.problems) == (["1", "more/dusk/2", "night/1"], [])
    assert {note.subject for note in pairing.passed_over} == {tmp_path / name for name in others.split()}


@pytest.mark.parametrize("folders", [["."], ["ir", "vi"]])
def test_unknown_suffixes_are_paired_by_content_or_named(tmp_path, folders):
    touch(tmp_path, "ir/1.png vi/1.jpg vi/2.png vi/3.png vi/f.04.png ir/5.xyz ir/6.xyz ir/1.txt ir/1.png.aux.xml")
    touch(tmp_path, "vi/1.jpg.msk vi/1.rpb")
    for name in ("ir/2.jfif", "ir/3", "ir/f.04", "vi/1.dng", "vi/1.jpg.ovr"):
        Image.new("L", (1, 1)).save(tmp_path / name, "JPEG")
    pairing = find_pairs(*(tmp_path / folder for folder in folders))
    assert ([pair.name for pair in pairing.pairs], pairing.problems) == (["1", "2", "3", "f.04"], [])
    assert [line.replace(f"{tmp_path}/", "") for line in pairing.passed_over] == [
        "ir/5.xyz: is no picture that a reader takes, so it is passed over, like 6.xyz",
        "vi/1.dng: has the name of a picture beside it, so it is passed over, like 1.jpg.ovr",
    ]


@pytest.mark.parametrize("folders", [["."], ["ir", "vi"]])
def test_pipes_devices_and_dead_links_are_named_and_never_opened(tmp_path, folders):
    touch(tmp_path, "ir/1.png vi/1.png")
    for name in ("ir/pipe.png", "vi/DJI_0001_T.JPG", "ir/pipe"):
        os.mkfifo(tmp_path / name)
    for name, target in {"null.png": os.devnull, "gone.png": "absent", "loop.png": "loop.png", "loop": "loop"}.items():
        (tmp_path / "vi" / name).symlink_to(target)
    pairing = find_pairs(*(tmp_path / folder for folder in folders))
    assert [pair.name for pair in pairing.pairs] == ["1"]
    assert [note.subject.stem for note in pairing.problems] == ["pipe", "DJI_0001_T", "gone", "loop", "null"]
    assert [note.subject.name for note in pairing.passed_over] == ["pipe", "loop"]


@pytest.mark.parametrize(
    "names",
    [
        "2 10 a a1 a02 a10",
        "cam1.2 cam1.12",
        "cam1.1 cam1.2 cam1.12 cam2.1",
        "cam_1.2 cam_1.3 cam_1.12",
        "cam_1.1 cam_1.2 cam_1.11 cam_1.12 cam_2.1 cam_2.2 cam_2.11 cam_2.12",
        "cam_0.2 cam_0.12",
        "flight2024.2 flight2024.12",
        "1.1 1.2 1.9 1.11 1.12",
        "1.1 1.2 1.9 1.10 1.11",
        "take1.09 take1.99 take1.100",
        "2024.1.5 2024.1.12",
        "1.25 1.5",
        "1700000000.1 1700000000.11 1700000000.12 1700000000.2",
        "time_1.1 time_1.11 time_1.12 time_1.2",
        "12.5 12.53 12.54 12.6 12.75",
        "frame_0.0 frame_0.125 frame_0.25 frame_0.5",
        "9 9.25 9.5 10.0",
        "t1.25 t1.5 t3",
        "frame0.25 frame0.5 frame0.75",
        "cam1_0.967 cam1_1.0 cam1_1.033 cam1_1.5",
        "img_1699999999.125 img_1699999999.2 img_1699999999.75",
        "cam1.1699999999.25 cam1.1699999999.5",
        "1.050 1.100 1.125",
    ],
)
def test_counts_and_times_both_play_in_order(names):
    assert in_natural_order(names.split()[::-1], str) == names.split()
