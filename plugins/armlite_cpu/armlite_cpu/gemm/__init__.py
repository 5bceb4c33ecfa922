"""Matrix products: packing weights, the kernel, and the layers that are nothing more."""
