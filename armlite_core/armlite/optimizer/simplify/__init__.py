"""Rules that remove work, or fold one layer into another."""
