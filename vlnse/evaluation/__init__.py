"""Walking a split's episodes, in this process or through a server."""
