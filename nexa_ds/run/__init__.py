"""A run: from a request to a starting point, and what surrounds its steps."""
