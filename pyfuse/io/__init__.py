"""Pictures, pairs and folders of pairs, in and out. Nothing here knows a model or imports torch."""

from pyfuse.io.atomic import atomic_path
from pyfuse.io.outputs import OutputGuard
from pyfuse.io.pair_names import Pair, Pairing
from pyfuse.io.pairing import find_pairs
from pyfuse.io.picture import LoadedPair, Picture, luma
from pyfuse.io.read import (
    ImageSource,
    load_infrared,
    load_pair,
    load_picture,
    load_visible,
    read_infrared,
    read_visible,
    register_reader,
)
from pyfuse.io.write import write_image

find_pairs_and_bundles = find_pairs  # its name in release 0.1.0

__all__ = [
    "ImageSource",
    "LoadedPair",
    "OutputGuard",
    "Pair",
    "Pairing",
    "Picture",
    "atomic_path",
    "find_pairs",
    "load_infrared",
    "load_pair",
    "load_picture",
    "load_visible",
    "luma",
    "read_infrared",
    "read_visible",
    "register_reader",
    "write_image",
]
