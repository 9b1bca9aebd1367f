"""Tells a forked child from the process that imported pyfuse, even if the kernels first load in the child."""

import os

_IMPORTER = os.getpid()


def is_forked() -> bool:
    return os.getpid() != _IMPORTER
