"""From a request to a checked, frozen config."""

from collections.abc import Collection, Mapping
from typing import Any

from loguru import logger

from miles_core.config.adapters import with_adapters_resolved
from miles_core.config.problems import Problems
from miles_core.config.request import Request
from miles_core.config.schema import CORE_SECTIONS, Config
from miles_core.config.settings import FrozenDict, Setting
from miles_core.plugins.discovery import Candidate, PluginSet
from miles_core.plugins.importing import add_import_paths
from miles_core.plugins.selection import PromptRewards, other_rewards, select
from miles_core.plugins.stored import checkpoint_settings, kept_defaults, outdated_defaults, saved_settings
from miles_core.plugins.values import converted, gathered, reward_settings, with_defaults, without_replaced
from miles_core.types.errors import InputError, blame


def resolve(
    request: Request, plugins: PluginSet, slots: Collection[str], also_read: Collection[str], problems: Problems
) -> tuple[Request, Config]:
    """Return the config of a command that fills those slots, and reads the sections `also_read` itself.

    A key that stands in the way is noted as a problem, and is left out of the request that is returned with it.
    """
    while True:
        try:
            config, set_keys = _resolve(request, plugins, slots, also_read)
            break
        except InputError as error:
            key = problems.first_named(str(error), request.values)
            problems.add_unless_implied(error, key)
            if key is None:
                problems.raise_any()
                raise
            problems.doubt(key)
            request = request.without(key)
    # The default that stands in for a misspelt provider is not to be complained of.
    for own in plugins.candidates:
        if problems.is_doubted(own.rules.key) or any(map(problems.is_doubted, own.provider.enabling_keys)):
            problems.doubt(f"{own.slot} {own.name}", f"{own.slot} {own.name!r}")
    unread = {key: why for key in set_keys if (why := _why_unread(plugins.catalog.by_key[key], config, plugins))}
    for key, why in unread.items():
        problems.add_unless_implied(why, key)
    problems.doubt(*unread)
    return request, config


def _resolve(
    request: Request, plugins: PluginSet, slots: Collection[str], also_read: Collection[str]
) -> tuple[Config, list[str]]:
    """Return the config, and the keys that it must read because the user has set them."""
    catalog = plugins.catalog
    request = gathered(request, catalog)
    values = with_adapters_resolved(without_replaced(converted(request, catalog), request, catalog), request)
    saved = saved_settings(request, catalog)
    resumed = checkpoint_settings(values, catalog) if "objective" in slots else {}
    stored = resumed or saved
    while True:
        defaults = plugins.defaults(FrozenDict(values))
        defaults |= kept_defaults(stored, plugins, defaults)
        # The default of a setting that may not change on resume cannot follow other changes either.
        defaults |= {key: v for key, v in resumed.items() if catalog.by_key[key].sticky and catalog.by_key[key].fixed}
        # One default can follow from another, so dropping one may outdate the next.
        if not (outdated := values.keys() & outdated_defaults(request, saved, plugins, defaults)):
            break
        values = {key: value for key, value in values.items() if key not in outdated}
    user_keys, values = set(values), with_defaults(values, defaults, catalog)
    named_rewards = reward_settings(values, catalog) if "reward" in slots else {}
    rewards = _with_functions_loaded(_in_use(named_rewards, values, slots, plugins), values, plugins)
    names = {name for key, own in named_rewards.items() if not key.startswith("reward.") for name in own}
    by_prompt, has_one_reward = PromptRewards(rewards, names), "reward" in slots and not values.get("reward.terms")
    rivals = other_rewards(plugins.candidates, values, by_prompt) if has_one_reward else []
    if rivals and ("reward.type" not in user_keys or request.values["reward.type"].is_default):
        del values["reward.type"]
    elif rivals and all(_overrides_reward_type(rival, request, plugins, stored) for rival in rivals):
        named = values.pop("reward.type")
        logger.warning("The {} replaces the reward {!r}. To sum both, list them in reward.terms.", rivals[0], named)
    chosen = select(plugins, slots, values, also_read, by_prompt)

    active = {name for name, (_, slot) in CORE_SECTIONS.items() if slot is None or slot in slots} | set(also_read)
    active.update(name for candidates in chosen.values() for candidate in candidates for name in candidate.sections)
    built = {}
    for name, section in catalog.sections.items():
        if name in active or name in CORE_SECTIONS:
            fields = {s.name: values.get(s.key, s.default) for s in section.settings}
            with blame(f"The settings of {section.owner}"):
                built[name] = section.settings_class(**{s.name: s.built(fields[s.name]) for s in section.settings})
    config = Config(
        **{name: built[name] for name in CORE_SECTIONS},
        providers=FrozenDict(
            {slot: tuple(candidate.name for candidate in candidates) for slot, candidates in chosen.items()}
        ),
        sections=FrozenDict({name: section for name, section in built.items() if name in active}),
        stored=FrozenDict(stored),
        rewards_by_key=FrozenDict(rewards),
        typed=frozenset(k for k, own in request.values.items() if k in user_keys and not (own.file or own.is_default)),
    )
    set_keys = []
    for key, given in request.values.items():
        if key not in user_keys or key not in values or given.is_default:
            continue
        if (key in defaults or catalog.by_key[key].is_switch) and values[key] == catalog.by_key[key].default:
            continue  # It only undoes a plugin's default or an earlier switch, as --no-use-tis does.
        # A saved config spells out every default, and also serves the commands that read only part of it.
        if given.file is None or ("objective" in slots and values[key] != catalog.by_key[key].default):
            set_keys.append(key)
    return config, set_keys


def _in_use(
    rewards: dict[str, Any], values: Mapping[str, Any], slots: Collection[str], plugins: PluginSet
) -> dict[str, Any]:
    """Without a source, a dataset's reward is needed only if an evaluator has a set of that name."""
    if "source" in slots:
        return rewards
    sections = {own.section for own in plugins.candidates if own.slot == "evaluator"}
    sets = {
        name
        for key, own in values.items()
        if key.split(".")[0] in sections and isinstance(own, Mapping)
        for name in own
    }
    return {
        key: own for key, own in rewards.items() if not (entry := plugins.catalog.entry_in(key)) or entry[1] in sets
    }


def _with_functions_loaded(rewards: dict[str, Any], values: Mapping[str, Any], plugins: PluginSet) -> dict[str, Any]:
    """Offer the functions that the settings of rewards name, and return those settings that are not the run's own."""
    add_import_paths(values.get("run.import_paths", ()))
    for key, names in rewards.items():
        for name in [names] if isinstance(names, str) else names:
            try:
                plugins.add_reward_function(name)
            except InputError as error:
                raise InputError(f"{error} It is named in {key}.") from error.__cause__
    return {key: weights for key, weights in rewards.items() if not key.startswith("reward.")}


def _overrides_reward_type(rival: Candidate, request: Request, plugins: PluginSet, stored: Mapping[str, Any]) -> bool:
    """Say whether another reward was asked for after the key `reward.type`, and so replaces it as a later word does."""
    if stored.get("reward.type", "") is None and not stored.get("reward.terms") and not request.saved:
        return True  # The command that started this run is repeated, and the rival is what the run has trained on.
    named, keys = request.values["reward.type"], list(request.values)
    if named.is_flag:
        return False
    for key in (key for key in rival.provider.enabling_keys if key in request.values and request.values[key].value):
        return request.values[key].file is None and keys.index(key) > keys.index("reward.type")
    return not named.follows_plugins and rival.plugin not in plugins.from_files


def _why_unread(setting: Setting, config: Config, plugins: PluginSet) -> str | None:
    if setting.section not in config.sections:
        readers = [f"the {candidate}" for candidate in plugins.candidates if setting.section in candidate.sections]
        reason = f" It belongs to {' and '.join(readers)}, not in use here." if readers else ""
        return f"{setting.label} is set, but nothing in this run reads it.{reason}"
    if setting.only_if is not None and not setting.is_read(config):
        return f"{setting.label} is set, but it is only read when {setting.only_if[0]}."
    return None
