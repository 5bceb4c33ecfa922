"""Copies, gathers and resizing."""
