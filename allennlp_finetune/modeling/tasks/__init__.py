"""The classifier and the tagger."""
