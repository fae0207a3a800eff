"""Statistics of a finished fit."""
