"""What a run works with, as plain records. This needs NumPy and the standard library, and nothing else."""
