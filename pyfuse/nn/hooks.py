from pyfuse.torch_private import has_hooks as hooked  # noqa: F401
