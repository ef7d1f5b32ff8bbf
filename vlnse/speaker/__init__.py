"""EnvDrop's speaker, which writes instructions for paths, so that followers have more to learn from."""
