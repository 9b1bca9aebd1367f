"""The manual's Python examples, run among small files of the names that they use."""

import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import pyfuse
from pyfuse.demo import night_scene
from pyfuse.inference import export_model
from pyfuse.models import BCMFIFuse
from tests.inference.video.clips import write_clip
from tests.io.test_bundles import flir_jpeg

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
EXAMPLES = {
    name: found for name, page in PAGES.items() if (found := re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


@pytest.fixture
def names(tmp_path, monkeypatch):
    """Makes the files, and gives the variables that the examples leave to the reader."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pyfuse, "train", partial(briefly, pyfuse.train))
    scene = night_scene()
    Image.fromarray(scene.ir).save("ir.tiff")
    Image.fromarray(scene.vi).save("vi.jpg")
    ir, vi = scene.ir[::2, ::2], scene.vi[::2, ::2]
    for side, pixels, video in (("ir", ir, "thermal.mkv"), ("vi", vi, "visible.mp4")):
        Image.fromarray(pixels).save(f"{side}.png")
        write_clip(Path(video), [pixels] * 2)
        for folder in (side, f"MSRS/train/{side}", f"MSRS/test/{side}", "results/SeAFusion"):
            Path(folder).mkdir(parents=True, exist_ok=True)
            shutil.copy(f"{side}.png", f"{folder}/1.png")
    flir_jpeg(Path("FLIR0001.jpg"))
    return {"pyfuse": pyfuse, "torch": torch, "thermal_camera": [ir], "visible_camera": [vi], "show": np.shape}


def briefly(train, *args, **settings):
    return train(*args, **settings | {"steps": 1})


@pytest.mark.parametrize("page", [page for page in EXAMPLES if page != "export.md"])
def test_the_examples_run(page, names):
    for example in EXAMPLES[page]:
        exec(example, names)


def test_the_export_examples_run(names):
    model = BCMFIFuse(width=2, depth=1, cmfc=False, ffb=False).eval()
    torch.nn.init.normal_(model.head.weight)
    ir, rgb = torch.rand(1, 1, 9, 12), torch.rand(9, 12, 3).numpy()
    for example, file, given in zip(
        EXAMPLES["export.md"],
        ("bcmfifuse.onnx", "ours.pt2"),
        ({"ir": ir[0, 0].numpy(), "rgb": rgb}, {"ir": ir, "vi": ir}),
        strict=True,
    ):
        export_model(model, file)
        exec(example, given)
        assert given["fused"].shape == ir.shape


def test_links_between_pages_lead_somewhere():
    for page in PAGES.values():
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
