"""Buildings, episodes, view features, the simulator and the metrics."""
