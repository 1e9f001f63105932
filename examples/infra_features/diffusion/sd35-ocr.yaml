# Flow-GRPO teaches Stable Diffusion 3.5 Medium to write the text that a prompt quotes. It has not been run.
plugins: [diffusion]
model:
  path: stabilityai/stable-diffusion-3.5-medium
data:
  path: signs.jsonl
  shuffle: true
diffusion:
  num_steps: 10
  eval_num_steps: 40
  guidance_scale: 4.5
  max_sequence_length: 128
sde:
  type: sde
  noise_level: 0.7
diffusion_kl:
  beta: 0.04
flow_grpo:
  global_std: true
lora:
  rank: 32
  alpha: 64
rollout:
  batch_size: 8
  n_samples: 16
reward:
  type: ocr
optim:
  lr: 3e-4
train:
  steps: 600
  ranks_per_node: 2
eval_sets:
  paths:
    signs: signs-test.jsonl
eval:
  interval: 20
