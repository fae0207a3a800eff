"""Arithmetic in two and three times the working precision."""
