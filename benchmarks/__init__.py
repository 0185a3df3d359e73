"""Measurements of speed, memory and accuracy. Run them from the project's root."""
