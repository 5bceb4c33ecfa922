"""Rules that make integer layers of float ones."""
