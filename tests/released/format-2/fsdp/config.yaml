# source: file
# episode: single_turn
# schedule: sync
# reward: deterministic_random
# advantage: ppo
# objective: policy_loss
# correction: tis
# transport: copy
# engine: torch
# trainer: fsdp
# launcher: local
# observer: console
plugins: []
plugin_versions:
  builtin: 0.1.0
model:
  path: ../model
  dtype: auto
  device: cpu
  numerics: null
  trust_remote_code: false
rollout:
  source: null
  episode: null
  schedule: null
  engine: null
  batch_size: 2
  n_samples: 3
  max_response_len: 4
  max_context_len: null
  temperature: 0.8
  top_p: 1.0
  top_k: -1
  stop: []
  stop_token_ids: []
  skip_special_tokens: true
  seed: 42
  max_staleness: 0
  episode_timeout: 3600.0
  engine_timeout: 3600.0
  max_failed_groups: 16
reward:
  type: deterministic_random
  terms: {}
  timeout: 600.0
filter:
  names: []
loss:
  advantage: ppo
  objective: null
  shapings: []
  corrections: []
  per_token: false
  fixed_length: null
ref:
  mode: null
  load: null
  lora_adapter_path: null
  cpu_offload: false
teacher:
  load: null
  lora_adapter_path: null
  cpu_offload: false
critic:
  load: null
  lr: null
  value_clip: 0.2
  only_steps: 0
lora:
  rank: 2
  alpha: 16.0
  target_modules: []
  adapter_path: null
ema:
  enabled: true
  rollout_weights: ema
  decay_init: 0.001
  decay_flat_steps: 0
  decay_ramp: 0.3
  decay_max: 0.5
optim:
  optimizer: adam
  lr: 0.02
  decay_style: linear
  min_lr: 0.0
  decay_iters: 6
  warmup_iters: 0
  weight_decay: 0.0
  beta1: 0.9
  beta2: 0.95
  eps: 0.001
  clip_grad: 1.0
train:
  backend: fsdp
  launcher: null
  nodes: 1
  ranks_per_node: 2
  max_restarts: 3
  steps: 2
  epochs: null
  updates_per_step: null
  global_batch_size: null
  max_tokens: 4096
  micro_batch_size: null
  logprob_chunk_size: 512
  recompute: none
  timeout: 7200.0
weights:
  transport: null
  interval: 1
  pause_mode: retract
  probe: true
  check_equal: false
offload:
  train: false
  rollout: false
eval:
  evaluators: []
run:
  save_interval: 20
  keep_checkpoints: 2
  seed: 1234
  observers: []
  import_paths: []
debug:
  rollout_only: false
  train_only: false
  load_rollout_data: null
data:
  path: ../rows.jsonl
  input_key: null
  label_key: null
  metadata_key: null
  tool_key: null
  apply_chat_template: false
  chat_template_kwargs: {}
  max_prompt_len: null
  shuffle: true
sync:
  over_sampling: 3
  max_refills: 20
discount:
  gamma: 1.0
  lambd: 1.0
kl:
  use_loss: false
  loss_coef: 0.0
  unbiased: false
  coef: 0.0
tis:
  enabled: true
  level: token
  mode: null
  clip: 2.0
  clip_low: null
  normalize: false
policy_loss:
  eps_clip: 0.2
  eps_clip_high: null
  eps_clip_c: null
  ratio_level: token
  use_rollout_logprobs: false
  entropy_coef: 0.0
engine:
  max_running_requests: 256
  kv_cache_gib: null
  cuda_graphs: true
  own_process: false
torch:
  threads: null
local:
  own_process: true
