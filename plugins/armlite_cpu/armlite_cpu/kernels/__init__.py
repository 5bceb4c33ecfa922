"""Kernel generators. Each is a frozen record of static facts that can emit one function."""
