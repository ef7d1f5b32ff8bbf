"""The bundle: an exported ensemble that can be served with nothing else, and without torch."""
