"""Branches and loops, which stay inside the native call as jumps between steps."""
