"""Layers that go step by step: recurrence and Fourier transforms."""
