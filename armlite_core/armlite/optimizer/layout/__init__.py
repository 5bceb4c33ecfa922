"""The pass that cancels transposes."""
