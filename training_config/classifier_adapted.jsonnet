// classifier.jsonnet, starting from the encoder that masked_lm.jsonnet adapted in runs/masked_lm.
(import 'classifier.jsonnet') + { model_name:: 'runs/masked_lm/transformer' }
