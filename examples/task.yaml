# A small model for the scientific tasks, trained from scratch in a few minutes on two CPU cores.
extends: tiny-v1
nexa:
  steps: 1000
  model: {hidden_size: 96, num_hidden_layers: 3, num_experts: 4, moe_intermediate_size: 96, initializer_range: 0.05}
  data: {vocab_size: 320}
  batch: {tokens: 2048, seq_len: 128}
  optimizer: {lr: 3e-3}
  checkpoint: {every: 500}
  eval: {every: 250}
