"""Shows a plan before a run, and a report after it."""
