"""Whether the models that a run names are those that its loss reads, and fit together."""

from contextlib import suppress

from miles_core.config.roles import CriticSettings
from miles_core.config.schema import Config
from miles_core.errors import InputError
from miles_core.plugins.plan import Plan
from miles_core.rollout.model import ModelInfo, load_tokenizer, loading_model


def check_roles(plan: Plan, inputs: frozenset[str]) -> None:
    config = plan.config
    ref, teacher = config.ref, config.teacher
    if "ref_logprobs" in inputs and ref.mode == "none":
        raise InputError("The loss needs a reference model, but --ref-mode is none.")
    if "ref_logprobs" not in inputs and (ref.load or ref.mode not in (None, "none")):
        raise InputError(
            f"--ref-{'load' if ref.load else 'mode'} is set, but nothing in this run reads a reference. "
            "Add --use-kl-loss, or leave it out."
        )
    if "teacher_logprobs" in inputs and teacher.load is None:
        raise InputError("The loss needs a teacher. Give --teacher-load.")
    if "teacher_logprobs" not in inputs and teacher.load is not None:
        raise InputError("--teacher-load is set, but nothing in this run reads a teacher. Add --use-opd.")
    if "values" not in inputs and config.critic != CriticSettings():
        raise InputError(
            "--critic-*, --value-clip or --num-critic-only-steps is set, but this run has no critic. "
            "--advantage-estimator ppo has one."
        )
    needs = {
        ("teacher", "--teacher-load"): teacher.load,
        ("role_adapters", "--ref-lora-adapter-path"): ref.lora_adapter_path,
        ("role_adapters", "--teacher-lora-adapter-path"): teacher.lora_adapter_path,
        ("role_offload", "--ref-cpu-offload"): ref.cpu_offload,
        ("role_offload", "--teacher-cpu-offload"): teacher.cpu_offload,
        ("lora", "--lora-rank"): config.lora.rank,
        ("critic", f"the critic of --advantage-estimator {config.providers['advantage'][0]}"): "values" in inputs,
        ("ema", "--use-ema"): config.ema.enabled,
    }
    (trainer,) = plan.chosen("trainer")
    for feature, flag in filter(needs.get, needs):
        if feature not in trainer.provider.features:
            raise InputError(f"The {trainer} cannot serve {flag}. The trainers torch and fsdp can (--train-backend).")


def check_vocabularies(config: Config, model: ModelInfo) -> None:
    """The other models are given the actor's token ids."""
    import transformers

    trust, own = config.model.trust_remote_code, model.tokenizer.get_vocab()
    for role in ("ref", "teacher", "critic"):
        if role not in config.sections or (path := config.sections[role].load) is None:
            continue
        with loading_model(path):
            architecture = transformers.AutoConfig.from_pretrained(path, trust_remote_code=trust)
        size, vocabulary = architecture.get_text_config().vocab_size, None
        with suppress(OSError, ValueError):
            tokenizer = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=trust)
            if len(tokenizer) > len(tokenizer.all_special_ids) + 1:
                vocabulary = tokenizer.get_vocab()
            if vocabulary != own and (adapter := getattr(config.sections[role], "lora_adapter_path", None)):
                vocabulary = (
                    own if load_tokenizer(path, adapter, architecture, trust).get_vocab() == own else vocabulary
                )
        # A folder of weights alone is taken at its size, but a teacher is seldom a relative of the actor.
        if vocabulary is None and role == "teacher":
            raise InputError(f"--teacher-load {path} has no tokenizer files to compare with those of {model.path}.")
        if size < model.vocab_size or vocabulary not in (None, own):
            raise InputError(f"--{role}-load {path} has another tokenizer or vocabulary than the model {model.path}.")
