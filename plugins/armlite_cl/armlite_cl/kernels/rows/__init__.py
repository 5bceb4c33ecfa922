"""Reductions, normalisations and pools."""
