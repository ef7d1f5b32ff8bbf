"""Members on disk: our snapshots, the authors' checkpoints, and the ensemble files that list them."""
