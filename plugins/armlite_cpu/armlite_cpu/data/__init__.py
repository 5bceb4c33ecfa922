"""Layers that find sizes in data, and layers that make values from next to nothing."""
