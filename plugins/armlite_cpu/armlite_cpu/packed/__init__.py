"""Products and lookups on weights that stay packed, a few bits each."""
