"""The OpenCL backend of armlite. Use it as `armlite.optimize(network, backends=["cl", "cpu"])`."""
