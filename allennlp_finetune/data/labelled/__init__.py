"""Labelled data: the readers of the classifier and the tagger."""
