"""The flags that belong to plugins which are not bundled."""

from miles_bundled_upstream.line import matches
from miles_core import Flags

ALIASES = {"--fully-async": "fully_async", "--true-on-policy-mode": "true_on_policy"}

MEGATRON_SIZES = (
    "--tensor-model-parallel-size",
    "--pipeline-model-parallel-size",
    "--context-parallel-size",
    "--expert-model-parallel-size",
    "--expert-tensor-parallel-size",
)
MEGATRON_FLAGS = (
    *MEGATRON_SIZES,
    *("--sequence-parallel", "--attention-backend", "--transformer-impl"),
    *("--decoder-first-pipeline-num-layers", "--decoder-last-pipeline-num-layers"),
)

# The first of each shows whether the plugin is loaded. Loading it must help, so a pattern matches no flag of upstream's
# that the plugin lacks.
FLAGS = {
    "sglang": "--colocate --sglang-* --eval-sglang-* --rollout-num-gpus --rollout-num-gpus-per-engine --eval-num-gpus "
    "--eval-num-gpus-per-engine --rollout-health-check-interval --rollout-health-check-timeout "
    "--update-weight-buffer-size --update-weight-disk-dir --update-weight-local-checkpoint-dir",
    "megatron": " ".join(MEGATRON_FLAGS),
    "diffusion": "--diffusion-num-steps --diffusion-* --globalize-reward-* --pickscore-*",
    "ray": "--ray-address --ray-timeout",
    "openenv": "--custom-agent-function-path --openenv-*",
    "fully_async": "--async-unused-samples-handler --async-max-concurrent-samples --async-max-refused-groups "
    "--async-data-buffer-capacity-factor --rollout-submission-granularity --custom-async-data-buffer-path",
}


def is_loaded(plugin: str, flags: Flags) -> bool:
    return flags.is_declared(FLAGS[plugin].split()[0])


def load_by_alias(flags: Flags) -> bool:
    """Return whether the line now names a further plugin."""
    before = set(flags.plugins)
    for flag, plugin in ALIASES.items():
        if (words := flags.words(flag)) is not None and not flags.is_declared(flag):
            flags.replace(flag, "--plugin", plugin, *words)
    return set(flags.plugins) != before


def advice_for(flag: str, flags: Flags) -> str | None:
    for plugin, patterns in FLAGS.items():
        if matches(flag, patterns) and not is_loaded(plugin, flags):
            return f"It belongs to the {plugin} plugin: leave it out, or load that with --plugin {plugin}."
    return None
