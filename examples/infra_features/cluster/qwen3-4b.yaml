# Not run at this size.
plugins: [megatron, sglang, ray, fully_async]
model:
  path: Qwen/Qwen3-4B
  device: cuda
data:
  path: math.jsonl
  apply_chat_template: true
  shuffle: true
rollout:
  batch_size: 32
  n_samples: 8
  max_response_len: 8192
reward:
  type: math
policy_loss:
  eps_clip_high: 0.28
optim:
  lr: 1e-6
train:
  ranks_per_node: 4
  steps: 1000
  updates_per_step: 2
  max_tokens: 9216
  recompute: full
megatron:
  tensor: 2
  sequence_parallel: true
sglang:
  num_gpus: 4
  options:
    mem-fraction-static: 0.8
weights:
  check_equal: true
ray:
  address: auto
