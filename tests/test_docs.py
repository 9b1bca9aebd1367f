"""The manual's examples, run among small files of the names that they use."""

import importlib
import re
import shlex
import shutil
import sys
from collections import Counter
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import pyfuse
from pyfuse.cli import main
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


@pytest.fixture(scope="module")
def scene():
    return night_scene()


@pytest.fixture
def names(scene, tmp_path, monkeypatch, unregister):
    """Makes the files, and gives the variables that the examples leave to the reader."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    brief = partial(briefly, pyfuse.train)
    for module in (pyfuse, pyfuse.training):
        monkeypatch.setattr(module, "train", brief)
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
    cameras = {"thermal_camera": [ir], "visible_camera": [vi], "show": np.shape}
    datasets = dict.fromkeys(("dataset", "other_dataset"), ((ir[:48, :64], vi[:48, :64]),))
    return {"pyfuse": pyfuse, "torch": torch, **cameras, **datasets}


def save_if_named(example):
    """An example that starts with a comment such as `# my_net.py` is that file."""
    if file := re.match(r"# (\w+\.py)\n", example):
        Path(file[1]).write_text(example)
        importlib.invalidate_caches()
    return bool(file)


def briefly(train, *args, **settings):
    return train(*args, **settings | {"steps": 1})


@pytest.mark.parametrize("page", [page for page in EXAMPLES if page not in ("api.md", "export.md", "extending.md")])
def test_the_examples_run(page, names):
    for example in EXAMPLES[page]:
        save_if_named(example)
        exec(example, names)


def test_the_page_on_extending_works_from_top_to_bottom(names, tmp_path, unregister):
    def forget_the_user_s_code():
        unregister()
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
                del sys.modules[name]

    for language, example in re.findall(r"```(\w+)\n(.*?)```", PAGES["extending.md"].read_text(), re.S):
        if language == "sh":
            for line in example.splitlines():
                forget_the_user_s_code()  # as a new process would
                with pytest.raises(SystemExit) as stop:
                    main(shlex.split(line)[1:])
                assert stop.value.code == 0, line
            forget_the_user_s_code()
        elif not save_if_named(example):
            exec(example, names)
    assert names["fused"].shape == (480, 640, 3)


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


@cache
def anchors(page):
    """As GitHub makes them from a page's headings."""
    headings = re.findall(r"^#+ (.+)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
    slugs = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{slug}-{repeat}" if repeat else slug for slug, count in slugs.items() for repeat in range(count)}


def test_links_between_pages_lead_somewhere():
    broken = []
    for page in PAGES.values():
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name} links to {file}#{anchor}")
    assert broken == []
