// Trains a tagger on CoNLL columns, CoNLL-U, word###TAG, or records with "tokens" and "tags".
// The demo data marks the names of Python's modules and functions.
local encoder = { type: 'transformer_tagger', model_name: 'sentence-transformers/all-MiniLM-L6-v2' };
local data = 'data/entities.conll';

{
  dataset_reader: encoder,
  // Two sides of one file. Two files work as well.
  train_data_path: data + '#train',
  validation_data_path: data + '#validation',
  model: encoder,
  data_loader: { batch_sampler: { type: 'bucket', batch_size: 16 } },
  trainer: {
    type: 'finetune',
    num_epochs: 3,
    grad_norm: 1.0,
    optimizer: {
      type: 'transformer',
      base: { type: 'adamw', lr: 3e-3, weight_decay: 0.01 },  // the new head
      embeddings_lr: 1e-4,
      encoder_lr: 1e-4,
      no_decay: true,
    },
    learning_rate_scheduler: { type: 'cosine_annealing', warmup_ratio: 0.1 },
    callbacks: [{ type: 'export_transformer' }],  // <run>/transformer, for transformers.pipeline
  },
}
