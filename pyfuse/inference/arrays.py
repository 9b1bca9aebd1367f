from pyfuse.devices import as_tensor

__all__ = ["as_tensor"]
