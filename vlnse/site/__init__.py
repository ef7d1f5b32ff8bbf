"""Your own building: from its occupancy map to a navigation graph, and routes to train on."""
