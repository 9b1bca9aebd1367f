from pathlib import Path

import pytest

from pyfuse.errors import InputError
from pyfuse.io import Pair
from pyfuse.training.data import hold_out, split_pairs


def named(names):
    return [Pair(name, Path("ir", name), Path("vi", name)) for name in sorted(names)]


@pytest.mark.parametrize(
    ("ir", "vi"),
    [
        ("Ir/{}.png", "Vis/{}.png"),
        ("train/ir/{}.png", "train/vi/{}.png"),
        ("infrared/train/{}.jpg", "visible/train/{}.jpg"),
        ("cropinfrared/{}.jpg", "crop_LR_visible/{}.jpg"),
        ("IR/{}.jpg", "VI/{}.jpg"),
        ("IR{}.png", "VIS{}.png"),
    ],
)
def test_published_layouts_train_without_their_test_split(tmp_path, write_pair, ir, vi):
    root = tmp_path / "data"
    for number in (1, 2):
        write_pair(root / ir.format(number), root / vi.format(number))
    if "train" in ir:
        write_pair(*(root / name.replace("train", "test").format(3) for name in (ir, vi)))
    assert [pair.ir for pair in split_pairs(root, None, 16)[0]] == [root / ir.format(1), root / ir.format(2)]


@pytest.mark.parametrize("folders", [["test"], ["test/msrs"], ["test/msrs/ir", "test/msrs/vi"], ["."]])
def test_a_test_split_is_refused(tmp_path, write_pair, folders):
    write_pair(tmp_path / "test/msrs/ir/1.png", tmp_path / "test/msrs/vi/1.png")
    data, vi = [*(tmp_path / folder for folder in folders), None][:2]
    with pytest.raises(InputError, match=r"test split|split 'train'"):
        split_pairs(data, vi, 16)


def test_a_published_validation_split_is_used(tmp_path, write_pair):
    for name in ("train/{}/1.png", "train/{}/2.png", "val/{}/3.png"):
        write_pair(tmp_path / name.format("ir"), tmp_path / name.format("vi"))
    split = split_pairs(tmp_path, None, 16)
    assert [[pair.name for pair in part] for part in split[:2]] == [["train/1", "train/2"], ["val/3"]]


def test_validation_pairs_are_not_trained_on(pairs):
    training, validation, *_ = split_pairs(pairs, None, 16)
    assert (len(training), len(validation), len({*training, *validation})) == (8, 2, 10)


def test_neighbouring_frames_stay_together():
    scenes = [{f"road_{start + 4 * frame}{'DN'[frame % 2]}" for frame in range(5)} for start in range(90, 2000, 100)]
    held_out = {pair.name for pair in hold_out(named(set().union(*scenes)), 16)}
    assert len(held_out) == 15
    assert all(scene <= held_out or not scene & held_out for scene in scenes)


def test_a_long_scene_is_held_out_whole():
    pairs = named(f"{scene:02}{frame:04}" for scene in range(6) for frame in range(40 + scene))
    assert hold_out(pairs, 16) == pairs[:40]


def test_an_unbroken_sequence_gives_up_its_end():
    assert {pair.name for pair in hold_out(named(map(str, range(1, 102))), 3)} == {"99", "100", "101"}
