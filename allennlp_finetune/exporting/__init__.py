"""Writes the transformer inside an AllenNLP model as a Hugging Face folder."""
