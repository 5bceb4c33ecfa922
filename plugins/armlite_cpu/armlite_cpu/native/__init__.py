"""Turning kernels into machine code, and running a program of them on threads."""
