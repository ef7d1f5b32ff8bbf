"""Choosing a destination before moving, in a building whose graph and view features are known."""
