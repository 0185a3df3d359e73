// AllenNLP's stock classifier on {"text": ..., "label": ...} lines: which module is a docstring from?
local data = 'data/docstrings.jsonl';

{
  model_name:: 'distilbert/distilbert-base-uncased',
  local transformer = { type: 'pretrained_transformer', model_name: $.model_name },

  dataset_reader: {
    type: 'split',  // gives any reader the #train and #validation paths
    validation_fraction: 0.2,
    reader: {
      type: 'text_classification_json',
      tokenizer: transformer { max_length: 128 },
      token_indexers: { tokens: transformer },
    },
  },
  train_data_path: data + '#train',
  validation_data_path: data + '#validation',
  model: {
    type: 'basic_classifier',
    text_field_embedder: { token_embedders: { tokens: transformer } },
    seq2vec_encoder: { type: 'cls_pooler', embedding_dim: 768 },
    dropout: 0.1,
    namespace: 'tags',  // where the indexer keeps its tokens; `allennlp predict` looks them up
  },
  data_loader: { batch_sampler: { type: 'bucket', batch_size: 16 } },
  trainer: (import 'task_trainer.libsonnet')(),
}
