"""What differs between CPUs: vector width, registers and the instructions for sums of products."""
