"""Names and numbers: what trains, at which rate, and when. Nothing here imports AllenNLP."""
