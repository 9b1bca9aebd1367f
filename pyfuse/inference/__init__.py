"""Fuse pictures with a model: one pair in memory, or many from disk to disk."""

from pyfuse.inference.files import fuse_file, fuse_folder
from pyfuse.inference.fuser import Fuser
from pyfuse.inference.options import FuseOptions
from pyfuse.inference.pair import fuse
from pyfuse.inference.stream import fuse_stream
from pyfuse.inference.video import fuse_video
from pyfuse.models import export_model

__all__ = ["FuseOptions", "Fuser", "export_model", "fuse", "fuse_file", "fuse_folder", "fuse_stream", "fuse_video"]
