"""From layers to operations: a module for each family registers what it takes, and picks and calls kernels."""
