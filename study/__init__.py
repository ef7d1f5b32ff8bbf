"""Which policy to make of a run's snapshots, tested on R2R: `python -m study --help`."""
