"""Several members that vote: the engine, its runtimes, and evaluation."""
