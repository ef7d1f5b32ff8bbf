"""The paper's claims, tested on R2R: `python -m study --help`."""
