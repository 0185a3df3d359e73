"""The language model: loading, loss, speed-ups, export and prediction."""
