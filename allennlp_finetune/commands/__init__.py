"""Subcommands of `allennlp`: parse, call, print."""
