"""Layers that work along an axis: reductions, normalisations, sorting and suppression."""
