import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pyfuse.io import atomic, atomic_path


def test_target_changes_only_at_the_end_and_has_normal_permissions(tmp_path):
    target = tmp_path / "a.txt"
    target.write_text("old")
    mode = target.stat().st_mode
    with atomic_path(target) as temporary:
        temporary.write_text("new")
        assert target.read_text() == "old"
        assert (temporary.parent, temporary.suffix) == (tmp_path, ".txt")
    assert (target.read_text(), target.stat().st_mode) == ("new", mode)
    assert list(tmp_path.iterdir()) == [target]


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ValueError, OSError])
def test_failure_keeps_the_old_file_and_leaves_nothing(tmp_path, failure):
    target = tmp_path / "a.txt"
    target.write_text("old")
    with pytest.raises(failure), atomic_path(target) as temporary:
        temporary.write_text("half")
        raise failure
    assert target.read_text() == "old"
    assert list(tmp_path.iterdir()) == [target]


def test_full_disk_names_the_target(tmp_path):
    with pytest.raises(OSError, match=r"a\.txt"), atomic_path(tmp_path / "new" / "a.txt"):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


KILLED = """
import os, signal, sys
from pyfuse.io import atomic
if sys.argv[2] == "no unnamed files":
    del os.O_TMPFILE
with getattr(atomic, sys.argv[1])("a.txt") as draft:
    (draft.write_bytes if sys.argv[1] == "atomic_path" else draft.write)(b"half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="only Linux has unnamed files")
@pytest.mark.parametrize(
    ("writer", "disk", "left"), [("atomic_file", "", 0), ("atomic_file", "no unnamed files", 1), ("atomic_path", "", 2)]
)
def test_a_killed_run_leaves_nothing_past_the_next_write(tmp_path, writer, disk, left):
    environment = os.environ | {"PYTHONPATH": str(Path(atomic.__file__).parents[2])}
    run = subprocess.run([sys.executable, "-c", KILLED, writer, disk], cwd=tmp_path, env=environment)
    assert (run.returncode, len(list(tmp_path.iterdir()))) == (-signal.SIGKILL, left)
    with atomic.atomic_file(tmp_path / "b.txt"):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["b.txt"]


def test_a_sweep_spares_live_drafts_and_the_users_files(tmp_path):
    spared = [tmp_path / name for name in (".pyfuse-notes", ".pyfuse-0123456789abcdef.png")]  # another machine's
    for path in (*spared, old := tmp_path / ".pyfuse-fedcba9876543210.png"):
        path.touch()
    os.utime(old, (0, 0))
    with atomic_path(tmp_path / "a.txt") as temporary:
        temporary.write_text("first")
        with atomic_path(tmp_path / "b.txt") as other:
            other.write_text("second")
    assert (tmp_path / "a.txt").read_text() == "first"
    assert sorted(tmp_path.glob(".*")) == sorted(spared)
