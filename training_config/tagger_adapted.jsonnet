// AllenNLP's stock tagger on word###TAG lines, starting from the encoder that masked_lm.jsonnet
// adapted in runs/masked_lm. A name on the Hugging Face hub works as well.
local model_name = 'runs/masked_lm/transformer';
local data = 'data/tagged.txt';
// "Mismatched": the data has words, and the transformer has word pieces.
local transformer = { type: 'pretrained_transformer_mismatched', model_name: model_name };

{
  dataset_reader: {
    type: 'split',
    validation_fraction: 0.2,
    reader: { type: 'sequence_tagging', token_indexers: { tokens: transformer } },
  },
  train_data_path: data + '#train',
  validation_data_path: data + '#validation',
  model: {
    type: 'simple_tagger',
    text_field_embedder: { token_embedders: { tokens: transformer } },
    encoder: { type: 'pass_through', input_dim: 768 },
  },
  data_loader: { batch_sampler: { type: 'bucket', batch_size: 16 } },
  trainer: (import 'task_trainer.libsonnet')(),
}
