"""Convolution through Winograd's transforms, for pictures and for signals."""
