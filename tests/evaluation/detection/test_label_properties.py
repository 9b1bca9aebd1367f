"""Known boxes survive every form and way of saving, and a damaged file gets a message, never a traceback."""

import json
import tempfile
from pathlib import Path
from xml.sax.saxutils import escape

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyfuse.errors import InputError
from pyfuse.evaluation.detection.boxes import Box
from pyfuse.evaluation.detection.labels import Annotations, read_labels, read_predictions
from pyfuse.io import Pair

PAIR = Pair("a", Path("ir/a.png"), Path("vi/a.png"))
SIZES = {PAIR: (256, 128)}  # powers of two, so that YOLO's fractions are exact
CLASSES = ["person", "vélo", "信号 灯", "R&D <van>"]
FORMS = ["yolo/a.txt", "voc/a.xml", "coco.json", "found/a.txt", "found.json"]

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=["too_slow"])
box_lists = st.lists(st.builds(Box, st.sampled_from(CLASSES), *[st.integers(0, 64)] * 4), max_size=4)


def text_of(form, boxes):
    if form.endswith(".txt"):
        score = " 1" if "found" in form else ""
        return "".join(
            f"{CLASSES.index(b.name)} {(b.left + b.width / 2) / 256} {(b.top + b.height / 2) / 128} "
            f"{b.width / 256} {b.height / 128}{score}\n"
            for b in boxes
        )
    if form.endswith(".xml"):
        objects = "".join(
            f"<object><name>{escape(b.name)}</name>\n<bndbox><xmin>{b.left}</xmin><ymin>{b.top}</ymin>"
            f"<xmax>{b.left + b.width}</xmax><ymax>{b.top + b.height}</ymax></bndbox></object>\n"
            for b in boxes
        )
        return f"<annotation>\n{objects}</annotation>\n"
    entries = [{"image_id": "a", "category_id": CLASSES.index(b.name), "bbox": b.xywh, "score": 1} for b in boxes]
    labels = {
        "images": [{"id": "a", "file_name": "a.png"}],
        "categories": [{"id": number, "name": name} for number, name in enumerate(CLASSES)],
        "annotations": entries,
    }
    return json.dumps(entries if "found" in form else labels, indent=1, ensure_ascii=False)


def read(form, content, classes):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / form).parent.mkdir(exist_ok=True)
        (folder / form).write_bytes(content)
        (folder / "classes.txt").write_bytes(classes)
        path = folder / Path(form).parts[0]
        if "found" in form:
            return read_predictions(path, SIZES, Annotations({}, []), str(folder / "classes.txt")).boxes.get(PAIR, [])
        return read_labels(path, SIZES).boxes[PAIR]


@pytest.mark.parametrize("form", FORMS)
@seeded
@given(
    boxes=box_lists,
    saved=st.sampled_from([("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")]),
    newline=st.sampled_from(["\n", "\r\n", "\r", " \t\r\n"]),
    end=st.sampled_from(["", "\n", "\n \n\n"]),
)
def test_boxes_come_back_however_the_file_was_saved(form, boxes, saved, newline, end):
    mark, encoding = saved
    texts = text_of(form, boxes).rstrip(), "\n".join(CLASSES)
    assert read(form, *((mark + text + end).replace("\n", newline).encode(encoding) for text in texts)) == boxes


@pytest.mark.parametrize("form", FORMS)
@seeded
@given(
    boxes=box_lists.filter(bool),
    junk=st.binary(max_size=3) | st.sampled_from([b"null", b"NaN", b"1e999", b"-", b"[]", b"{}", b'""', b"\n"]),
    data=st.data(),
)
def test_damage_gives_boxes_or_one_line_that_names_the_file(form, boxes, junk, data):
    words = text_of(form, boxes).encode().split(b" ")
    index = data.draw(st.integers(0, len(words) - 1))
    words[index] = junk + b"," * (b"," in words[index])
    try:
        found = read(form, b" ".join(words), "\n".join(CLASSES).encode())
    except InputError as error:
        assert Path(form).parts[0] in str(error)
        assert "\n" not in str(error)
    else:
        assert len(found) <= len(boxes)
        assert all(box.name and min(box.width, box.height) >= 0 for box in found)
