"""From what a person said to where a robot should go, in a site whose map, names and photos are known."""
