"""Snapshot ensembles for vision-and-language navigation."""
