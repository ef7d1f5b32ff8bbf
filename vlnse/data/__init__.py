"""Getting a data folder ready: fetching the public files, checking them, and building R4R."""
