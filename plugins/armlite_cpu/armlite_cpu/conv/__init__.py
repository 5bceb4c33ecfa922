"""Convolutions of every kind, and pools."""
