"""What a fit gives back: statistics, reports, errors and warnings."""
