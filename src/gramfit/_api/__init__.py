"""The public functions, a file for each, and `Gram` with its file format."""
