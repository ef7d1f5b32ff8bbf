"""What a server saw and decided: writing it, reading it, and running it through another ensemble."""
