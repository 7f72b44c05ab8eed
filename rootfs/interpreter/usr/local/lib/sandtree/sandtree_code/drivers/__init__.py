"""One program for each language, and what they share."""
