# DiffusionNFT teaches the pipeline of prepare.py to put its square in the corner that the prompt names.
plugins: [diffusion]
model:
  path: runs/tiny_sd3
data:
  path: prompts.jsonl
  shuffle: true
diffusion:
  height: 8
  width: 8
  num_steps: 6
  guidance_scale: 1
  max_sequence_length: 4
rollout:
  batch_size: 8
  n_samples: 8
reward:
  type: squares.as_prompted
loss:
  objective: nft
nft:
  # The corner is settled at the two highest levels of noise.
  timestep_fraction: 0.34
optim:
  lr: 3e-4
train:
  steps: 150
  micro_batch_size: 256
eval_sets:
  paths:
    squares: prompts.jsonl
  n_samples: 20
eval:
  interval: 30
