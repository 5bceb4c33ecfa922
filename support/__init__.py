"""What tests, benchmarks and scripts share. None of it is part of the product."""
