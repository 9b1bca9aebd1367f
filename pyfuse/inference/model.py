from pyfuse.inference.render import to_luma as luma_plane  # noqa: F401
