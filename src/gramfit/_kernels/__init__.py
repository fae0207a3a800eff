"""The compiled kernels: their sources, and the settings that govern them."""
