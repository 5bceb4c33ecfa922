"""Attention, without the scores ever leaving the cache: one way for many queries, and one for a few."""
