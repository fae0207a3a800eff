"""One fit, from its rows to its `Solution`."""
