"""The CPU backend of armlite. `armlite_cpu.generator` is its public interface for other plugins."""
