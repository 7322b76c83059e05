"""`nexa study`: turn papers into varied material to learn from, and an exam."""
