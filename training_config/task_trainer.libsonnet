// The trainer that the classifier and the tagger share: discriminative rates, gradual unfreezing.
function(steps_per_stage) {
  type: 'finetune',
  num_epochs: 2,
  grad_norm: 1.0,
  validation_metric: '+accuracy',
  optimizer: {
    type: 'transformer',
    base: { type: 'adamw', lr: 1e-3, weight_decay: 0.01 },  // the new head learns fastest
    encoder_lr: 1e-4,  // the top block
    layer_decay: 0.8,  // each block below it, and then the embeddings, get 0.8 as much again
    no_decay: true,
  },
  learning_rate_scheduler: { type: 'cosine_annealing', warmup_steps: 5 },
  // The head trains first, then one more part joins at each stage, from the top down.
  callbacks: [{ type: 'gradual_unfreeze', steps_per_stage: steps_per_stage }],
}
