import pytest

from pyfuse.cli import main
from pyfuse.models.registry import shipped_path


def test_it_lists_every_shipped_file_and_each_is_under_two_megabytes(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["models"])
    lines = capsys.readouterr().out.splitlines()
    files = sorted(shipped_path("bcmfifuse").parent.iterdir(), key=lambda path: path.stem)
    assert stop.value.code == 0
    assert [line.split()[0] for line in lines[:5]] == [*(path.stem for path in files), "mean", "max"]
    assert "60,459 parameters" in lines[0]
    assert max(path.stat().st_size for path in files) < 2_000_000
