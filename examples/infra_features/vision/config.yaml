model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
vision:
  # One tile of 64 tokens for a picture. By default it is enlarged to 17.
  processor_kwargs: {do_image_splitting: false}
data:
  path: train.jsonl
  apply_chat_template: true
  shuffle: true
rollout:
  batch_size: 8
  n_samples: 8
  max_response_len: 10
reward:
  type: colours.first_named
optim:
  lr: 5e-6
train:
  steps: 24
eval_sets:
  paths:
    held_out: held_out.jsonl
    blank: blank.jsonl
  temperature: 0
