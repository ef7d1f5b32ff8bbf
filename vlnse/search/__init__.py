"""Finding the best ensemble. Ensembles share every encoding, and every step along a common path."""
