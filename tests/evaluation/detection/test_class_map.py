import pytest

from pyfuse.errors import InputError
from pyfuse.evaluation.detection.boxes import Box
from pyfuse.evaluation.detection.classes import map_classes, renamed

KNOWN = ["person", "car", "truck", "traffic light"]


def boxes(*names):
    return [Box(name, 0, 0, 1, 1) for name in names]


def test_synonyms_match_and_the_rest_are_named():
    classes = map_classes(boxes("People", "Lamp", "cone", "cone"), KNOWN)
    assert classes.detected == {"person": "people", "traffic light": "lamp"}
    assert classes.unmapped == {"cone": 2}
    assert renamed(boxes("cone", "Lamp"), classes.labelled) == boxes("lamp")
    assert renamed(boxes("car", "Traffic_Light"), classes.detected) == boxes("lamp")


def test_equal_name_goes_before_a_synonym():
    assert map_classes(boxes("lamp"), [*KNOWN, "lamp"]).detected == {"lamp": "lamp"}


def test_rules_join_classes_on_either_side():
    classes = map_classes(boxes("car", "van"), KNOWN, ["van=car", "van=truck"])
    assert classes.labelled == {"car": "car/van", "van": "car/van"}
    assert classes.detected == {"car": "car/van", "truck": "car/van"}


@pytest.mark.parametrize(
    ("rules", "message"),
    [([], "knows none"), (["van"], "expected LABEL="), (["van=lorry"], "'lorry' is not"), (["vn=car"], "'vn' is not")],
)
def test_mistakes(rules, message):
    with pytest.raises(InputError, match=message):
        map_classes(boxes("van"), KNOWN, rules)


def test_accents_match_however_they_are_stored():
    classes = map_classes([Box("ve\u0301lo", 0, 0, 1, 1)], ["V\u00e9lo"])
    assert renamed(boxes("V\u00e9lo"), classes.detected) == boxes("v\u00e9lo")
