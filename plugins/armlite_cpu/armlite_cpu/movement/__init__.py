"""Layers that move values without changing them, and resizing."""
