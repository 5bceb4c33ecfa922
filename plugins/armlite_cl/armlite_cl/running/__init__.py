"""What a run does: its script, and the ways to enqueue that."""
