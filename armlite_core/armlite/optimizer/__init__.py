"""From a network to subgraphs on backends: passes that tidy it, then assignment and partitioning."""
