"""How calls that are not one dense batch reach the backend: by sums, groups, patterns or paths."""
