"""The entry points: they check and convert arguments, call the core, and say what happened."""
