from pyfuse.devices import download, is_cuda, upload

__all__ = ["download", "is_cuda", "upload"]
