"""cl's part of a compiled file: its stored form, and what that asks of a device."""
