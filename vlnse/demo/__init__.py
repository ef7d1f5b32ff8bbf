"""The whole pipeline on generated houses, with no download and no licensed data."""
