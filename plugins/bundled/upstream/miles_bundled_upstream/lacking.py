"""What to do about the flags that Miles Core refuses. The first pattern that matches counts."""

from miles_bundled_upstream.line import lack_of, matches

BALANCING = "balancing or dropping of experts' tokens"
LOW_PRECISION = "FP8, INT4 or float16 training"
_A_PLUGIN = "Write a provider on the hook {}, and load it with --plugin."

_FEATURES = {
    "--attention-dropout --hidden-dropout --lora-dropout": ("dropout", "Give 0, or leave it out."),
    "--fp16 --fp8-* --fp4-* --te-precision-* --extra-high-precision-* --first-last-layers-bf16 --loss-scale": (
        LOW_PRECISION,
        "Leave it out, and give an unquantised model with --dtype bfloat16 or --dtype float32.",
    ),
    "--main-*-dtype --exp-avg-*dtype --no-keep-fp32-master --stream-optimizer-state-moment-dtype": (
        "optimizer state below float32",
        "Leave it out. --optimizer-cpu-offload keeps the state in host memory.",
    ),
    "--moe-*-loss-coeff --moe-router-load-balancing-type --moe-router-bias-update-rate --moe-input-jitter-eps "
    "--moe-expert-capacity-factor --moe-pad-expert-input-to-capacity --moe-router-force-*": (
        BALANCING,
        "Leave it out, or give a rate or a coefficient as 0.",
    ),
    "--moe-router-freeze-gate --freeze-* --only-train-params-*": (
        "freezing of chosen weights",
        "Leave it out to train all, or use --lora-rank with --target-modules.",
    ),
    "--enable-mtp-training --mtp-loss-scaling-factor": ("training of multi-token prediction", "Leave it out."),
    "--use-indexer-replay --use-rollout-indexer-replay": ("replay of a sparse attention's indexer", "Leave it out."),
    "--experts-shared-outer-loras --no-sglang-lora-use-virtual-experts": (
        "LoRA on experts",
        "Leave it out, and name the attention's layers in --target-modules.",
    ),
    "--multi-lora-* --lora-train-only": ("runs with several adapters, or with one that is not served", "Leave it out."),
    "--lora-type": ("adapter that q, k and v share", "Leave it out: each layer has its own, as with canonical_lora."),
    "--opd-type --opd-teacher-urls --opd-teacher-key --opd-log-prob-top-k --opd-top-k-* --opd-topk-* --opd-reward-*": (
        "teacher on a server, or distillation over the top k",
        "Use --use-opd --teacher-load PATH, which scores the sampled tokens in the trainer.",
    ),
    "--custom-tis-function-path --get-mismatch-metrics --custom-config-path": (
        "flag for a correction's function or its YAML file",
        "See --tis-mode, --tis-level and --use-rejection. A config file of ours goes first on the line.",
    ),
    "--use-opsm --opsm-delta": ("OPSM", "Use --use-rejection, which leaves out what has drifted too far."),
    "--mask-offpolicy-in-partial-rollout": ("masking of older tokens", "Use --use-tis, which reweights them."),
    "--keep-old-actor": ("copy of the old actor", "Use --use-rollout-logprobs or --use-tis."),
    "--ref-update-interval": ("periodic copy to the reference", "For one that follows, use --use-ema --ref-mode ema."),
    "--reset-optimizer-states --critic-lr-warmup-iters --lr-warmup-init --lr-wsd-* --warmup-ratio": (
        "such schedule of the optimizer",
        "Leave it out. See --lr-warmup-iters and --lr-decay-style.",
    ),
    "--finetune --no-load-optim --no-load-rng --start-rollout-id --*ckpt-step --override-*-scheduler "
    "--use-checkpoint-*-scheduler": (
        "resume of a part of the state",
        "--load with --step resumes all of it. To start anew from a run's weights, give its hf/ as --hf-checkpoint.",
    ),
    "--allow-partial-train-step --disable-rollout-trim-samples": (
        "updates of a fixed size with a remainder",
        "Use --num-steps-per-rollout, which divides whatever a step has.",
    ),
    "--eval-min-new-tokens --eval-max-context-len": ("such limit for evaluations", "See --eval-max-response-len."),
    "--eval-max-prompt-len --eval-tool-key": (
        "such flag for all evaluations",
        "Write eval_sets.sets.NAME.max_prompt_len=N or eval_sets.sets.NAME.tool_key=KEY.",
    ),
    "--prefill-num-servers": ("separate prefill servers", "Leave it out."),
    "--use-mlflow --mlflow-* --use-prometheus --prometheus-* --dashboard-*": (
        "such tracker",
        "Use --use-wandb, --use-tensorboard or `miles report`.",
    ),
    "--custom-model-provider-path --custom-megatron-*-path --spec": (
        "hooks into Megatron's model",
        "Leave it out: the model is transformers' own, or its own code with --trust-remote-code.",
    ),
    "--custom-reward-post-process-path --custom-pg-loss-reducer-function-path": (
        "flag for that function",
        _A_PLUGIN.format("miles_loss"),
    ),
    "--data-source-path --disable-rollout-global-dataset --rollout-buffer-url --rollout-task-type "
    "--fetch-trajectory-retry-times --min-batch-collection-ratio": (
        "flag for that source of prompts",
        _A_PLUGIN.format("miles_rollout"),
    ),
    "--custom-*-path --buffer-filter-path --rollout-*-path": (
        "flag for that function",
        "Write a plugin instead, and load it with --plugin.",
    ),
    "--ci-* --dumper-* --debug-deterministic-collective --debug-disable-optimizer --debug-exit-after-rollout "
    "--debug-skip-weight-update --*-witness --witness-* --enable-event-analyzer --memory-recorder --memory-snapshot-* "
    "--record-memory-history --profile-* --use-pytorch-profiler --save-local-weight-checksum "
    "--check-rematerialize-* --load-debug-rollout-data-subsample": (
        "counterpart of that aid to debugging",
        "Leave it out.",
    ),
}

_ADVICE = {
    "--recompute-logprobs-via-prefill": "Leave it out: --plugin true_on_policy matches the sampled log-probs.",
    "--save-hf": "Leave it out: the final model is written to hf/ in the --save folder. `miles export` writes others.",
    "--save-trigger-sentinel": "Leave it out: a run that is stopped by a signal saves first.",
    "--save-debug-*-data": "Trained episodes are in samples/ of the --save folder. See also --save-debug-rollout-data.",
    "--tensorboard-dir": "Leave it out: --use-tensorboard writes to tensorboard/ in the --save folder.",
    "--wandb-run-*": "Leave it out: each start is a W&B run of its own, named after the run folder or WANDB_NAME.",
    "--check-weight-update-[as]* --check-lora-weight-equal": (
        "Use --check-weight-update-equal alone, which compares every tensor exactly."
    ),
    "--eval-hf-dir": "Leave it out: snapshots are written to snapshots/ in the --save folder.",
    "--critic-save": "Leave it out: the critic is in the actor's checkpoints.",
    "--disable-compute-advantages-and-returns": "Leave it out: --loss-type sft_loss is all that fine-tuning needs.",
    "--loss-mask-type": "Leave it out: the chat template says which tokens are the assistant's.",
    "--use-routing-replay": "Use --use-rollout-routing-replay, which replays the engine's choice of experts.",
    "--ema-rollout-policy": "It is now --rollout-weights, with the values actor (formerly live) and ema.",
    "--eval-reward-key": "Leave it out: evaluations use --reward-key, and eval/SET-pass@1 is the accuracy.",
    "--rollout-external*": "Give running servers to --sglang-urls.",
    "--router-*": "Leave it out: there is no router process.",
    "--control-server-port --mini-ft-*": "Leave it out: a lost trainer is restarted (--trainer-max-restarts).",
    "--mooncake-*": "Leave it out: batches go straight to the trainer's ranks.",
    "--http-proxy": "Set http_proxy in the environment.",
    "--use-session-server --session-* --tito-*": (
        "Leave it out: an agent in --custom-agent-function-path always gets an endpoint that keeps its tokens."
    ),
    "--tokenizer-model --tokenizer-type": "Leave it out: the tokenizer is that of --hf-checkpoint.",
    "--exclude-modules": "Name the layers to adapt in --target-modules.",
    "--config": "A config file of ours goes first on the line.",
}


def advice_for(flag: str) -> str | None:
    advice = _ADVICE | {patterns: lack_of(*lack) for patterns, lack in _FEATURES.items()}
    return next((text for patterns, text in advice.items() if matches(flag, patterns)), None)
