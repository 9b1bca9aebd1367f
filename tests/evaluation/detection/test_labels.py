import json
from pathlib import Path

import pytest

from pyfuse.errors import InputError
from pyfuse.evaluation.detection.boxes import Box
from pyfuse.evaluation.detection.labels import read_labels, read_predictions
from pyfuse.io import Pair, find_pairs

STREET, EMPTY, UNLABELLED = (Pair(f"test/00{n}", Path(f"ir_00{n}.png"), Path(f"vi_00{n}.png")) for n in (1, 2, 3))
SIZES = dict.fromkeys((STREET, EMPTY, UNLABELLED), (200, 80))
BOXES = {STREET: [Box("person", 25, 10, 50, 20), Box("vélo", 100, 0, 100, 80)], EMPTY: []}


def voc(*objects, width=200):
    body = "".join(
        f"<object><name>{name}</name>\n<bndbox><xmin>{left}</xmin><ymin>{top}</ymin>"
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>\n"
        for name, left, top, right, bottom in objects
    )
    return f"<annotation>\n<size><width>{width}</width><height>80</height></size>\n{body}</annotation>"


def coco(**changes):
    images = [(7, "images\\test\\001.jpg"), (1, "002.jpg"), (9, "train/003.jpg")]
    boxes = [(7, 3, [25, 10, 50, 20]), (7, 5, [100, 0, 100, 80]), (9, 3, [0, 0, 5, 5])]
    content = {
        "images": [{"id": n, "file_name": name, "width": 200, "height": 80} for n, name in images],
        "categories": [{"id": 3, "name": "person"}, {"id": 5, "name": "vélo"}],
        "annotations": [{"image_id": n, "category_id": k, "bbox": box, **changes} for n, k, box in boxes],
    }
    return json.dumps(content, indent=1, ensure_ascii=False)


FILES = {
    "classes.txt": "person\nvélo\n\n",
    "yolo/vi_001.txt": "0 0.25 0.25 0.25 0.25\n\n1\t0.75 0.5 0.5 1\n",
    "yolo/002.txt": "",
    "voc/test/001.xml": voc(("person", 25, 10, 75, 30), ("vélo", 100, 0, 200, 80)),
    "voc/test/002.XML": voc(),
    "coco.json": coco(),
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(changes, encoding="utf-8", newline="\n"):
        for name, text in (FILES | changes).items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text, encoding=encoding, newline=newline)

    return write


@pytest.mark.parametrize("saved", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
@pytest.mark.parametrize("form", ["yolo", "voc", "coco.json"])
def test_three_forms_agree(write, form, saved):
    write({}, *saved)
    assert read_labels(Path(form), SIZES).boxes == BOXES


def test_a_class_list_in_capitals_is_found(write):
    write({})
    Path("classes.txt").rename("Classes.TXT")
    assert read_labels(Path("yolo"), SIZES).boxes == BOXES


def test_a_legacy_code_page_is_named(write):
    write({}, "cp1252")
    with pytest.raises(InputError, match=r"classes\.txt: not UTF-8"):
        read_labels(Path("yolo"), SIZES)


def test_published_voc_agrees_with_its_yolo_conversion(data):
    root = data / "detection"
    sizes = {pair: (1280, 1024) for pair in find_pairs(root).pairs if pair.name.startswith("llvip")}
    from_voc, from_yolo = (read_labels(root / form, sizes).boxes for form in ("voc", "labels"))
    assert len(from_voc) == 5
    for pair, boxes in from_voc.items():
        assert [pytest.approx(box.xywh, abs=0.01) for box in boxes] == [box.xywh for box in from_yolo[pair]]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("yolo/002.txt", "\n0 0.5 0.5 0.1", "002.txt, line 2: expected 5 numbers"),
        ("yolo/002.txt", "0 0,5 0,5 0,1 0,1", "002.txt, line 1: .*'0,5'"),
        ("yolo/002.txt", "0 50 40 10 10", "line 1: .*fractions"),
        ("yolo/002.txt", "0 0.5 nan 0.1 0.1", "line 1: .*NaN"),
        ("yolo/002.txt", "2 0.5 0.5 0.1 0.1", "line 1: class 2 is not among the 2"),
        ("yolo/classes.txt", "person\n\ncar", "classes.txt, line 2: is empty"),
        ("yolo/001.txt", "", "ambiguous"),
        ("yolo/001.xml", voc(), "both VOC and YOLO"),
        ("voc/003.xml", "<annotation>\n<object>", "003.xml: .*line 2"),
        ("voc/003.xml", voc(("car", 9, 0, 1, 5)), "003.xml, object 1: .*negative"),
        ("voc/003.xml", voc(("", 0, 0, 1, 5)), "object 1: 'name' is missing"),
        ("voc/003.xml", voc(width=400), "400x80 picture, but the pair is 200x80"),
        ("coco.json", "{\n,", "coco.json, line 2: not JSON"),
        ("coco.json", coco(bbox=[1, 2]), "annotation 1: bbox must be"),
        ("coco.json", coco().replace('"person"', "null"), "category 3 has no name"),
        pytest.param("coco.json", "[" * 100_000, "coco.json: ", id="nested"),
        ("coco.json", coco(image_id=4), "annotation 1: no image has the id 4"),
    ],
)
def test_bad_labels_are_located(write, name, text, message):
    write({name: text})
    with pytest.raises(InputError, match=message):
        read_labels(Path(Path(name).parts[0]), SIZES)


def test_crowds_and_difficult_objects_are_ignored(write):
    difficult = voc(("car", 0, 0, 5, 5)).replace("</name>", "</name><difficult>1</difficult>")
    write({"coco.json": coco(iscrowd=1), "voc/test/001.xml": difficult})
    boxes = [read_labels(Path(form), SIZES).boxes[STREET][0] for form in ("voc", "coco.json")]
    assert [(box.ignored, box.crowd) for box in boxes] == [(True, False), (True, True)]


def result(image, category):
    return json.dumps([{"image_id": image, "category_id": category, "bbox": [25, 10, 50, 20], "score": 0.5}])


@pytest.mark.parametrize(
    ("labels", "name", "text", "classes", "found"),
    [
        ("voc", "found/001.txt", "11 0.25 0.25 0.25 0.25 0.5", "coco80", "stop sign"),
        ("yolo", "found.json", result("test/001", 13), "coco91", "stop sign"),
        ("yolo", "found.json", result(1, 1), "labels", "vélo"),  # YOLOv5 turns the stem 001 into a number
        ("coco.json", "found.json", result(7, 5), "labels", "vélo"),
    ],
)
def test_saved_predictions(write, labels, name, text, classes, found):
    write({name: text})
    saved = read_predictions(Path(Path(name).parts[0]), SIZES, read_labels(Path(labels), SIZES), classes)
    assert saved.boxes == {STREET: [Box(found, 25, 10, 50, 20, 0.5)]}


@pytest.mark.parametrize(
    ("path", "classes", "message"),
    [("yolo", "labels", "line 1: .*--save-conf"), ("a.json", None, "detector_classes"), ("a.json", "labels", "'x'")],
)
def test_unusable_predictions(write, path, classes, message):
    write({"a.json": result("x", 0)})
    with pytest.raises(InputError, match=message):
        read_predictions(Path(path), SIZES, read_labels(Path("yolo"), SIZES), classes)
