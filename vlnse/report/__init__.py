"""Why an ensemble is better than its members, as one page and as JSON."""
