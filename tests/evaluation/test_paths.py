from pathlib import Path

import pytest

from pyfuse.evaluation.paths import ShortPaths
from pyfuse.io import Pair, Pairing


@pytest.mark.parametrize(
    ("ir", "vi", "short"),
    [
        ("/home/ada/set/ir/1.png", "/home/ada/set/vi/1.png", "ir/1.png, vi/1.png"),
        ("/home/ada/ir/1.png", "/mnt/ada/vi/1.png", "ir/1.png, vi/1.png"),
        ("/home/ada/1_ir.png", "/home/ada/1_vi.png", "1_ir.png, 1_vi.png"),
        ("../../ada/ir/1.png", "../../ada/vi/1.png", "ir/1.png, vi/1.png"),
        ("set/ir/1.png", "set/vi/1.png", "set/ir/1.png, set/vi/1.png"),
    ],
)
def test_paths_start_at_the_input(ir, vi, short):
    shorten = ShortPaths(Pairing([Pair("1", Path(ir), Path(vi))]), [Path("/data/ada/runs/ours")])
    assert f"{shorten(Path(ir))}, {shorten(Path(vi))}" == shorten(f"{ir}, {vi}") == short
    assert shorten("ours: /data/ada/runs/ours/1.*: no such picture") == "ours: ours/1.*: no such picture"


def test_pairs_may_mix_absolute_and_relative_paths():
    pairs = [Pair(root, Path(root, "ir/1.png"), Path(root, "vi/1.png")) for root in ("set", "/mnt/ada")]
    assert [ShortPaths(Pairing(pairs))(pair.ir) for pair in pairs] == ["set/ir/1.png", "ir/1.png"]
