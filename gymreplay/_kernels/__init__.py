"""How hot loops are compiled. The loops themselves sit beside the code that calls them."""

from gymreplay._kernels.compiling import inlined, kernel

__all__ = ["inlined", "kernel"]
