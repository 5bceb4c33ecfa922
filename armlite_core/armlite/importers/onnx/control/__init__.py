"""What is more than tensors in and tensors out: operators with bodies, and sequences."""
