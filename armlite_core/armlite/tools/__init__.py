"""What the commands compute, for use from Python. Each module is imported only when it is asked for."""
