// causal_lm.jsonnet on two CPU workers. For GPUs, list their ids: cuda_devices: [0, 1].
(import 'causal_lm.jsonnet') + {
  distributed: { cuda_devices: [-1, -1] },
  // For each worker, so a step still has 4 rows.
  data_loader+: { batch_size: 2 },
}
