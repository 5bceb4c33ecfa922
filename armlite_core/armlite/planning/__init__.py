"""From a tidy graph to a plan: which backend runs each layer, the copies between them, and their memory."""
