"""Writing small TFLite and Circle files, and judging them by LiteRT."""
