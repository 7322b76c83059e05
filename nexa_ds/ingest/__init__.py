"""`nexa prepare`: turn a user's files into a corpus."""
