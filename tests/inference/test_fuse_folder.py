import os

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from pyfuse.alignment import Alignment
from pyfuse.distributed import Cluster
from pyfuse.inference import files, fuse_folder
from pyfuse.io import find_pairs, read, register_reader
from pyfuse.models import BCMFIFuse

COUNT = 20


class Infrared(nn.Module):
    def forward(self, ir, vi):
        return ir


@pytest.fixture
def pairing(tmp_path):
    for index in range(COUNT):
        for side in ("ir", "vi"):
            Image.new("L", (8, 6), index).save(tmp_path / f"{side}_{index:02}.png")
    return find_pairs(tmp_path)


def test_few_pairs_are_in_flight_and_each_lands_under_its_name(pairing, tmp_path, monkeypatch):
    reads, original = [], files._read
    monkeypatch.setattr(files, "_read", lambda *args: reads.append(args) or original(*args))
    for done, (pair, error) in enumerate(fuse_folder(pairing, tmp_path / "out", Infrared())):
        assert error is None
        assert len(reads) - done <= 5
        assert (np.asarray(Image.open(tmp_path / f"out/{pair.name}.png")) == int(pair.name)).all()
    assert done + 1 == len(reads) == COUNT


def test_failures_of_the_model_and_the_disk_name_their_pair(pairing, tmp_path):
    class FailsOnBlack(nn.Module):
        def forward(self, ir, vi):
            return ir / ir

    pairing.pairs[1] = pairing.pairs[1]._replace(name="blocked/01")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/blocked").touch()
    errors = {pair.name: error for pair, error in fuse_folder(pairing, tmp_path / "out", FailsOnBlack())}
    assert "vi_00.png: the model returned NaN" in str(errors.pop("00"))
    assert isinstance(errors.pop("blocked/01"), OSError)
    assert list(errors.values()) == [None] * (COUNT - 2)


def test_interruption_leaves_only_whole_pictures(pairing, tmp_path):
    class Interrupted(nn.Module):
        def forward(self, ir, vi):
            if ir.max() > 2.5 / 255:
                raise KeyboardInterrupt
            return ir

    with pytest.raises(KeyboardInterrupt):
        list(fuse_folder(pairing, tmp_path / "out", Interrupted()))
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["00.png", "01.png", "02.png"]


@pytest.fixture
def model():
    tiny = BCMFIFuse(width=8, depth=1).eval()
    next(tiny.parameters()).data += 0.01  # so that it counts as trained
    return tiny


@pytest.fixture
def resume(pairing, tmp_path):
    """Resume a run on three pairs, and return the names of those that were fused."""
    del pairing.pairs[3:]

    def resume(model, **options):
        kept = []
        outcomes = list(fuse_folder(pairing, tmp_path / "out", model, resume=True, on_kept=kept.append, **options))
        assert [error for _, error in outcomes] == [None] * 3
        return [pair.name for pair in pairing.pairs if pair not in kept]

    return resume


@pytest.mark.parametrize("options", [{}, {"format": "jpg", "strip_metadata": True}, {"format": "tif", "depth": 16}])
def test_resume_keeps_whole_results_only(resume, model, tmp_path, options):
    assert resume(model, **options) == ["00", "01", "02"]
    first, second, third = sorted((tmp_path / "out").iterdir())
    first.unlink()
    second.write_bytes(second.read_bytes()[:-30] if options.get("format") != "jpg" else second.read_bytes()[:-4])
    untouched = third.stat().st_ino
    assert resume(model, **options) == ["00", "01"]
    assert third.stat().st_ino == untouched


def test_resume_sees_through_an_unchanged_size_and_time(resume, model, pairing, tmp_path):
    source = tmp_path / "vi_01.png"
    Image.new("L", (8, 6), 1).save(source, "BMP")
    resume(model)
    before = source.stat()
    Image.new("L", (8, 6), 99).save(source, "BMP")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert source.stat().st_size == before.st_size
    errors = [error for _, error in fuse_folder(pairing, tmp_path / "out", model, resume=True) if error]
    assert [error.note.cause for error in errors] == ["exists and was made from other sources"]
    assert resume(model, overwrite=True) == ["01"]


def test_resume_redoes_all_for_other_options_or_weights(resume, model):
    resume(model)
    for options in ({"black_hot": True}, {"window": (0, 9)}, {"window": (0, 10)}, {"strip_metadata": True}, {}):
        assert len(resume(model, **options)) == 3
    assert resume(model, max_megapixels=1) == []
    with torch.no_grad():
        list(model.parameters())[-1] += 0.001
    assert len(resume(model)) == 3


def test_resume_sees_a_layers_setting_and_another_alignment(resume, model):
    resume(model)
    model.decoder[0].slope = 0.5
    assert len(resume(model)) == 3
    for shift, redone in ((1, 3), (1, 0), (1.001, 3)):
        assert len(resume(model, alignment=Alignment([[1, 0, shift], [0, 1, 0], [0, 0, 1]], (8, 6), (8, 6)))) == redone


@pytest.mark.parametrize("code", ["module", "layer", "hook", "warp", "reader"])
def test_resume_never_vouches_for_a_users_code(resume, model, monkeypatch, code):
    options = {"alignment": lambda ir, shape: (ir, torch.ones_like(ir))} if code == "warp" else {}
    resume(model, **options)
    if code == "module":
        model = Infrared()
    elif code == "layer":
        model.fusions[0] = Infrared()
    elif code == "hook":
        model.head.register_forward_hook(lambda module, inputs, output: -output)
    elif code == "reader":
        monkeypatch.setattr(read, "READERS", list(read.READERS))
        register_reader(".png")(lambda path: np.zeros((6, 8), np.uint8))
    assert len(resume(model, **options)) == len(resume(model, **options)) == 3


def test_ranks_share_the_pairs_and_still_notice_a_common_output(pairing, tmp_path):
    pairing.pairs[1] = pairing.pairs[1]._replace(name="00")
    shares = [
        dict(fuse_folder(pairing, tmp_path / "out", Infrared(), cluster=Cluster(number, 3))) for number in range(3)
    ]
    assert sorted(pair for share in shares for pair in share) == sorted(pairing.pairs)
    assert all(len(share) >= 6 for share in shares)
    assert "another pair" in str(shares[0][pairing.pairs[1]])
    assert len(list((tmp_path / "out").iterdir())) == COUNT - 1
