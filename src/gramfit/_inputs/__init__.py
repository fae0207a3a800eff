"""The door: arguments are converted and checked here, once."""
