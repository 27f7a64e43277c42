"""How hot loops are compiled. The loops themselves sit beside the code that calls them."""

from gymreplay._kernels.jit import hot_kernel, inlined, kernel

__all__ = ["hot_kernel", "inlined", "kernel"]
