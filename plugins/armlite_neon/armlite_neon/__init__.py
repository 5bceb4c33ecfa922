"""The AArch64 backend of armlite. Its entry point is `armlite_neon.plugin`."""
