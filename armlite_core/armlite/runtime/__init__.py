"""Running a model: plans, their memory, and the checks on inputs."""
