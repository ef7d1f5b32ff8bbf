"""Making a site ready for its robot: building its bundle, and trying sentences on it."""
