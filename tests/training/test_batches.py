import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from pyfuse.errors import InputError
from pyfuse.io import find_pairs, luma, read_infrared, read_visible
from pyfuse.losses import saliency
from pyfuse.training.config import load_config
from pyfuse.training.data import split_data
from pyfuse.training.sampler import Place, Sampler
from pyfuse.training.store import PairStore


def sampler_of(root, channels=1, **settings):
    config = load_config(None, {"preset": "plain", "crop": 16, "batch": 5, "validation_pairs": 0} | settings)
    store = PairStore(split_data(root, None, None, config), channels, config, lambda: None)
    return Sampler(store, config), store


def drawn(sampler, numbers):
    """(4, N, 1, H, W): the four maps of all these batches."""
    draws = sampler.draws([Place(0, number) for number in numbers], torch.device("cpu"))
    return torch.cat([torch.stack(draw.batch) for draw in draws], 1)


def whole_maps(pair):
    ir, vi = read_infrared(pair.ir), read_visible(pair.vi)
    images = torch.from_numpy(np.stack([ir, luma(vi)]))[None]
    return torch.cat([images, saliency(images)], 1)[0]


def locate(crop, wholes):
    """Which pair a (4, H, W) crop comes from, whether it is flipped, and its corner."""
    for index, whole in enumerate(wholes):
        windows = whole[1].unfold(0, crop.shape[1], 1).unfold(1, crop.shape[2], 1)
        for flipped in (False, True):
            errors = (windows - (crop[1].flip(1) if flipped else crop[1])).abs().amax((2, 3))
            if errors.min() < 1e-4:
                return index, flipped, *divmod(int(errors.argmin()), errors.shape[1])
    raise AssertionError("the crop is in no picture")


def test_a_round_crops_every_pair_once_with_the_saliency_of_the_whole(pairs):
    sampler, _ = sampler_of(pairs, stride=4)
    wholes = [whole_maps(pair) for pair in find_pairs(pairs).pairs]
    found = []
    for crop in drawn(sampler, range(2))[:, :, 0].unbind(1):
        index, flipped, top, left = locate(crop, wholes)
        expected = wholes[index][:, top : top + 16, left : left + 16]
        expected = expected.flip(2) if flipped else expected
        torch.testing.assert_close(crop[:3], expected[:3], atol=1e-5, rtol=0)
        assert (crop[3] - expected[3]).abs().mean() < 1e-3  # a luma between two levels may round either way
        found.append((index, flipped, top, left))
    indices, flips, tops, lefts = zip(*found, strict=True)
    assert sorted(indices) == list(range(10)) != list(indices)
    assert set(flips) == {False, True}
    assert {offset % 4 for offset in tops + lefts} == {0}
    assert len(set(tops)) > 1 < len(set(lefts))
    assert sampler.epoch_size == 10 * 7 * 9


def test_a_batch_depends_on_its_place_and_the_seed_alone(pairs):
    in_order = drawn(sampler_of(pairs)[0], range(4))
    assert torch.equal(drawn(sampler_of(pairs)[0], [3]), in_order[:, 15:])
    assert not torch.equal(drawn(sampler_of(pairs, seed=1)[0], [3]), in_order[:, 15:])
    assert not torch.equal(in_order[:, :10], in_order[:, 10:])


@pytest.mark.parametrize(("cache_mb", "streamed"), [(0, 10), (0.03, 6)])
def test_streaming_gives_the_same_batches(pairs, cache_mb, streamed):
    sampler, store = sampler_of(pairs, cache_mb=cache_mb)
    assert store.streamed == streamed
    assert torch.equal(drawn(sampler, range(9)), drawn(sampler_of(pairs)[0], range(9)))


def test_a_streamed_file_that_changes_stops_the_run(pairs, tmp_path, write_pair):
    root = shutil.copytree(pairs, tmp_path / "data")
    sampler, _ = sampler_of(root, cache_mb=0)
    write_pair(root / "ir/0300.png", root / "vi/0300.png", seed=99)
    with pytest.raises(InputError, match=r"0300\.png: .* changed during training"):
        drawn(sampler, range(2))


def test_raw_thermal_data_keeps_its_fine_steps_and_grey_serves_as_colour(tmp_path):
    Image.fromarray(np.arange(20000, 21600, dtype=np.uint16).reshape(40, 40)).save(tmp_path / "IR1.png")
    Image.new("L", (40, 40), 51).save(tmp_path / "VIS1.png")
    sampler, _ = sampler_of(tmp_path, channels=3, crop=0, batch=1)
    (draw,) = sampler.draws([Place(0, 0)], torch.device("cpu"))
    assert len(draw.batch.ir.unique()) > 1500
    assert torch.equal(draw.batch.vi, torch.full((1, 3, 40, 40), 0.2))


def test_sizes_that_do_not_fit_are_named_and_resizing_mends_them(pairs, tmp_path, write_pair):
    root = shutil.copytree(pairs, tmp_path / "data")
    write_pair(root / "ir/small.png", root / "vi/small.png", height=24)
    with pytest.raises(InputError, match=r"small\.png: is 48x24, too small for crop = 32"):
        sampler_of(root, crop=32)
    with pytest.raises(InputError, match=r"small\.png: differs in size"):
        sampler_of(root, crop=0)
    assert drawn(sampler_of(root, crop=0, resize=32)[0], range(3)).shape == (4, 15, 1, 32, 32)


def test_zoomed_crops_run_from_close_ups_to_the_whole_height(tmp_path):
    ramp = np.tile(np.arange(0, 240, 3, dtype=np.uint8)[:, None], 100)
    for name in ("IR1.png", "VIS1.png"):
        Image.fromarray(ramp).save(tmp_path / name)
    ir, vi = drawn(sampler_of(tmp_path, zoom=1)[0], range(40))[:2]
    rows_spanned = (ir[:, 0, -1, 0] - ir[:, 0, 0, 0]) * 255 / 3
    assert torch.equal(ir, vi)
    assert rows_spanned.min() < 10 < 68 < rows_spanned.max()


def test_pairs_are_read_as_fuse_reads_them(tmp_path, scene):
    ir, vi, _ = scene(0)
    for name, pixels in {"two/IR1.png": ir[::2, ::2], "two/VIS1.png": vi, "one/1.png": np.dstack([vi, ir])}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / name)
    assert sampler_of(tmp_path / "two")[1][0][0].shape == (2, 40, 48)
    planes, _ = sampler_of(tmp_path / "one", thermal_alpha=True, black_hot=True)[1][0]
    assert np.array_equal(planes[0], (255 - ir).astype(np.uint16) * 257)


def test_only_the_overlap_is_trained_on(tmp_path):
    Image.new("L", (48, 40), 255).save(tmp_path / "IR1.png")
    Image.new("L", (48, 40), 51).save(tmp_path / "VIS1.png")

    def shift(ir, shape):
        coverage = torch.nn.functional.pad(torch.ones(1, 1, 35, 41), (7, 0, 0, 5))
        return ir * coverage, coverage

    planes, _ = sampler_of(tmp_path, alignment=shift)[1][0]
    assert planes.shape == (2, 35, 41)
    assert planes[0].min() == 65535


def test_a_border_without_data_is_not_trained_on(tmp_path):
    degrees = np.tile(np.linspace(20, 30, 48, dtype=np.float32), (40, 1))
    degrees[:, :20] = degrees[9, 30] = np.nan  # a border, and a dead pixel
    Image.fromarray(degrees).save(tmp_path / "IR1.tif")
    Image.fromarray(np.tile(np.arange(48, dtype=np.uint8), (40, 1))).save(tmp_path / "VIS1.png")
    planes, _ = sampler_of(tmp_path)[1][0]
    assert np.array_equal(planes[1], np.tile(np.arange(20, 48) * 257, (40, 1)))
