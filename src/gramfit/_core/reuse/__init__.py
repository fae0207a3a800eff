"""Fits that start from an inverse made apart from them: penalties, ridge paths, a factorized X."""
