"""Imports the code that a user names: `file.py`, `package.module`, and either with `:name` after it."""

import importlib
import importlib.util
import os
import re
import sys
import traceback
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from pyfuse.errors import InputError, PyfuseError

# A module's name needs two letters, since one before a colon is a Windows drive.
_REFERENCE = re.compile(r"(.+\.py|[^\W\d]\w*(?:\.\w+)+|[^\W\d]\w+):([^\W\d]\w*)")
_folders: set[Path] = set()


def split_reference(reference: str | os.PathLike[str]) -> tuple[str, str] | None:
    """The code and the name in `file.py:name` or `package.module:name`. None for other text, or an existing file."""
    match = _REFERENCE.fullmatch(os.fspath(reference))
    return (match[1], match[2]) if match and not Path(reference).is_file() else None


def import_object(reference: str | os.PathLike[str]) -> Any:
    """What `file.py:name` or `package.module:name` names."""
    if not (parts := split_reference(reference)):
        raise InputError("expected file.py:name or package.module:name", subject=reference)
    module = import_code(parts[0])
    if not hasattr(module, parts[1]):
        raise InputError(f"defines no {parts[1]}", subject=parts[0])
    return getattr(module, parts[1])


def import_code(name: str) -> ModuleType:
    """Imports `file.py` or `package.module`, once. Both can import from the current folder."""
    if name.endswith(".py") and not Path(name).is_file():
        raise InputError("no such file", subject=name)
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # last, so that it hides no installed package
    importlib.invalidate_caches()
    try:
        return _import_file(Path(name).resolve()) if name.endswith(".py") else importlib.import_module(name)
    except PyfuseError:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" at line {frames[-1].lineno} of {frames[-1].filename}" if frames else ""
        raise InputError(f"importing it raised {type(error).__name__}{place}: {error}", subject=name) from error


def _import_file(path: Path) -> ModuleType:
    """Its folder stands as a package of its own, so relative imports work and two files may both be model.py."""
    folder = path.parent
    package = f"pyfuse_user_{zlib.crc32(bytes(folder)):08x}"
    name = f"{package}.{path.stem.replace('.', '_')}"
    if name in sys.modules:
        return sys.modules[name]
    _prefer_neighbours(folder)
    sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(folder)]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _prefer_neighbours(folder: Path) -> None:
    """Makes `import blocks` find this folder's, as in a script, even if an earlier file imported its own `blocks`."""
    neighbours = {entry.stem for entry in folder.iterdir()}
    hidden = {
        top
        for name, module in list(sys.modules.items())
        if (top := name.partition(".")[0]) in neighbours
        and any(str(getattr(module, "__file__", "")).startswith(str(other / top)) for other in _folders - {folder})
    }
    for name in [name for name in sys.modules if name.partition(".")[0] in hidden]:
        del sys.modules[name]
    _folders.add(folder)
    sys.path.insert(0, str(folder))
