"""Compiled gradients of unchanged NumPy code, with real loops, branches and in-place writes."""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
