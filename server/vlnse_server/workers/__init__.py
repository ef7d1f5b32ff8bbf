"""`--workers`: a supervisor, and several serving processes that listen on one port."""
