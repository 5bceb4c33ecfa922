"""Compiled files. Reading and running one needs NumPy and the standard library, and nothing else."""
