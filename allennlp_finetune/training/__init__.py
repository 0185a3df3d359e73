"""Adapters between the plans and the AllenNLP trainer."""
