"""Today's pictures are those that pyfuse has always made, within one grey level. Only documented names are used.

The files in pictures/ were written by `record` at commit 6a7b86d.
"""

import json
import os
from pathlib import Path
from unittest import mock

import imagecodecs
import numpy as np
import pytest
import torch

import pyfuse
from pyfuse.inference import fuse_stream
from tests.compatibility.scenes import counts, scene

PICTURES = Path(__file__).parent / "pictures"
IR, VI = scene()
RIG = {
    "content": "pyfuse alignment",
    "format": 1,
    "ir_size": [32, 24],
    "vi_size": [64, 48],
    "matrix": [[1.7, -0.1, 17.5], [0.1, 1.7, -4.0], [0.0004, 0.0, 1.0]],  # the left and the bottom stay uncovered
}


def fuse(ir=IR, vi=VI, **options):
    return pyfuse.fuse(ir, vi, device="cpu", **options)


def aligned(**options):
    Path("rig.json").write_text(json.dumps(RIG))
    return fuse(IR[::2, ::2], alignment="rig.json", **options)


def tensors(**options):
    """A batch of two, as one 16-bit picture."""
    ir, vi = (torch.from_numpy(np.stack(side)) / 255 for side in zip(scene(1, 24), scene(2, 24), strict=True))
    fused = fuse(ir[:, None], vi.movedim(3, 1), **options)
    assert fused.dtype == torch.float32
    return (fused.movedim(1, 3).flatten(0, 1).squeeze(2) * 65535).round().numpy().astype(np.uint16)


def tiled(model, size):
    ir, vi = scene(0, *size)
    with mock.patch.dict(os.environ, PYFUSE_MEMORY_MB="2"):
        return fuse(ir, vi[..., 1], model=model)[:: size[0] // 60, :: size[1] // 75]


def stream(model, infrared=np.asarray):
    """Five frames, one above the other: a body walks, a hot patch enters, and then the scene is cut."""
    frames = [scene(seed, 24, 48) for seed in (0, 1, 1, 2, 3)]
    for ir, _ in frames[2:]:
        ir[2:8, 30:40] = 255
    frames[4] = tuple(255 - side[::-1, ::-1] for side in frames[4])
    return np.vstack(list(fuse_stream(((infrared(ir), vi) for ir, vi in frames), model, device="cpu")))


CASES = {
    "bcmfifuse": fuse,
    "bcmfifuse-lite": lambda: fuse(model="bcmfifuse-lite"),
    "two-branch-gan": lambda: fuse(model="two-branch-gan"),
    "grey-source": lambda: fuse(vi=VI[..., 1]),
    "style-grey": lambda: fuse(style="grey"),
    "style-thermal": lambda: fuse(style="thermal"),
    "depth-16": lambda: fuse(*scene(0, 24, 32), depth=16),
    "black-hot": lambda: fuse(255 - IR, black_hot=True, style="grey"),
    "false-colour": lambda: fuse(np.dstack([IR, IR // 2, IR // 4]), false_colour=True, style="grey"),
    "raw": lambda: fuse(counts(IR), style="grey"),
    "raw-window": lambda: fuse(counts(IR), window=(7500, 8600)),
    "resampled": lambda: fuse(IR[::2, ::2], style="grey"),
    "stretched": lambda: fuse(IR[::3, ::2], stretch=True, style="grey"),
    "aligned": aligned,
    "aligned-thermal": lambda: aligned(style="thermal"),
    "tensors": tensors,
    "tensors-options": lambda: tensors(black_hot=True, style="grey"),
    "tiles": lambda: tiled("bcmfifuse", (110, 150)),
    "tiles-lite": lambda: tiled("bcmfifuse-lite", (390, 530)),
    "stream": lambda: stream("bcmfifuse"),
    "stream-raw": lambda: stream("bcmfifuse-lite", counts),
}


@pytest.mark.parametrize("case", CASES)
def test_the_picture_is_unchanged(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture, recorded = CASES[case](), imagecodecs.png_decode((PICTURES / f"{case}.png").read_bytes())
    assert (picture.shape, picture.dtype) == (recorded.shape, recorded.dtype)
    grey_levels = (picture.astype(float) - recorded) * 255 / np.iinfo(recorded.dtype).max
    assert np.abs(grey_levels).max() <= 1
    assert abs(grey_levels.mean()) < 0.1  # rounding errs both ways, where truncation would not


def record(case):
    """Pins a new case. Never record an old one again to make its test pass."""
    (PICTURES / f"{case}.png").write_bytes(imagecodecs.png_encode(np.ascontiguousarray(CASES[case]()), level=9))
