# Not run at this size.
plugins: [megatron, sglang, ray, fully_async]
model:
  path: Qwen/Qwen3-30B-A3B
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
  nodes: 2
  ranks_per_node: 8
  steps: 1000
  updates_per_step: 2
  max_tokens: 9216
  recompute: full
megatron:
  tensor: 4
  expert: 8
  expert_tensor: 1
  sequence_parallel: true
sglang:
  num_gpus: 8
  gpus_per_server: 4
  options:
    mem-fraction-static: 0.8
weights:
  check_equal: true
ray:
  address: auto
