"""A small typed builder of LLVM IR, in which kernels are written."""
