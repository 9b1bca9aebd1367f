"""Fuse with a model: one pair in memory, files, folders, live frames or video. All run through `Fuser`."""

from pyfuse.inference.files import fuse_file, fuse_folder
from pyfuse.inference.fuser import FuseOptions, Fuser, fuse
from pyfuse.inference.video import fuse_stream, fuse_video
from pyfuse.models import export_model

__all__ = ["FuseOptions", "Fuser", "export_model", "fuse", "fuse_file", "fuse_folder", "fuse_stream", "fuse_video"]
