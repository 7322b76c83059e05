"""`nexa dashboard`: follow runs in a browser, from their logs."""
