"""Sums that add: streams, windows and folds."""
