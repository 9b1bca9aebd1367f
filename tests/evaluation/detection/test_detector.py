import json

import numpy as np
import pytest
from PIL import Image

from pyfuse.errors import InputError
from pyfuse.evaluation.detection.detector import Detector
from pyfuse.evaluation.detection.labels import read_labels
from pyfuse.evaluation.detection.scoring import score
from pyfuse.io import find_pairs


def test_default_detector_finds_the_labelled_people(data):
    root = data / "detection"
    (pair,) = (pair for pair in find_pairs(root).pairs if pair.name == "llvip_010007")
    picture = np.asarray(Image.open(pair.ir))
    labels = read_labels(root / "voc", {pair: (1280, 1024)}).boxes[pair]
    found = Detector("facebook/detr-resnet-50", "cpu")(picture)
    assert score([labels], [found], resamples=0).overall.ap50 > 0.7


def test_code_that_comes_with_a_model_is_not_run(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(InputError, match="custom code"):
        Detector(str(tmp_path), "cpu")
    assert not (tmp_path / "ran").exists()
