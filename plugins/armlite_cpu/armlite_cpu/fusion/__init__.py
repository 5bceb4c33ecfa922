"""Element-by-element layers, alone or as the epilogue of another kernel."""
