"""Attention, in one launch where the scores need never be stored."""
