"""Registering the requested plugins, and asking them what they offer."""

import inspect
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pluggy

from miles_core.config.catalog import Catalog
from miles_core.config.passed import shown
from miles_core.config.request import Given
from miles_core.config.schema import Config
from miles_core.config.translation import Flags
from miles_core.plugins.importing import import_failure
from miles_core.plugins.loading import Plugin, bundled_plugins, load_plugin
from miles_core.specs import hooks as hookspecs
from miles_core.specs.providers import SLOTS, Command, Provider, Slot
from miles_core.types.errors import InputError, blame, suggestion

HOOKS = [name for name in vars(hookspecs) if name.startswith("miles_")]


@dataclass(frozen=True)
class Candidate:
    """A candidate is a provider, with the slot it is for and the plugin it came from."""

    provider: Provider
    slot: str
    plugin: Plugin
    rules: Slot
    is_function: bool = False
    """Its name is the dotted path of a user's function."""

    @property
    def name(self) -> str:
        return self.provider.name

    @property
    def section(self) -> str | None:
        return None if self.provider.settings is None else getattr(self.provider.settings, "section", self.name)

    @property
    def sections(self) -> dict[str, type]:
        own = {self.section: self.provider.settings} if self.section and self.provider.settings else {}
        return own | sections_named(self.provider.reads)

    def __str__(self) -> str:
        return f"{self.slot} {shown(self.name)!r} of {self.plugin}"


def sections_named(settings_classes: Iterable[type]) -> dict[str, type]:
    for settings_class in settings_classes:
        if not hasattr(settings_class, "section"):
            raise InputError(f"{settings_class.__name__} is named in `reads`, so it needs a class variable `section`.")
    return {settings_class.section: settings_class for settings_class in settings_classes}  # type: ignore[attr-defined]


def _check_factory(provider: Provider) -> None:
    try:
        inspect.signature(provider.factory).bind(None, None)
    except ValueError:
        pass  # A function written in C may have no signature.
    except TypeError:
        raise InputError(
            f"the factory of {provider.name!r} must take (settings, context). "
            "For a function that needs no building, use Provider.of(function)."
        ) from None


class PluginSet:
    """It holds the bundled plugins, and then the requested ones in order."""

    def __init__(self, requested: Iterable[Given] = ()) -> None:
        self._manager = pluggy.PluginManager("miles")
        self._manager.add_hookspecs(hookspecs)
        self._slots = dict(SLOTS)
        self.plugins: list[Plugin] = []
        self.requested: list[Plugin] = []
        """It leaves out those that were only required."""
        self.candidates: list[Candidate] = []
        self.commands: dict[str, Command] = {}
        self.command_owners: dict[str, Plugin] = {}
        self.catalog = Catalog()
        for plugin in bundled_plugins():
            self._add(plugin)
        self.from_files: list[Plugin] = []
        """A config file brought these, by name or as a requirement."""
        for given in requested:
            plugin, count = load_plugin(given), len(self.plugins)
            self._add_with_requirements(plugin, ())
            self.from_files += self.plugins[count:] if given.file else []
            self.requested += [known for known in self.plugins if known.module is plugin.module]

    def call(self, hook: str, **arguments: Any) -> None:
        for plugin in self.plugins:
            with blame(f"The hook {hook} of {plugin}"):
                self._call(plugin, hook, **arguments)

    def translate(self, flags: Flags) -> None:
        for plugin in reversed(self.plugins):
            with blame(f"The hook miles_flags of {plugin}"):
                self._call(plugin, "miles_flags", flags=flags)

    def problems_with(self, config: Config, plugin: Plugin) -> Iterator[str]:
        with blame(f"The hook miles_check_config of {plugin}"):
            for result in self._call(plugin, "miles_check_config", config=config):
                if isinstance(result, Iterable):
                    yield from [result] if isinstance(result, str) else result

    def defaults(self, given: Mapping[str, Any], only: Collection[str] | None = None) -> dict[str, Any]:
        """Of two plugins that set one key, the later wins, unless only the earlier has `trylast`."""
        defaults, last = {}, [own.plugin for own in self._manager.hook.miles_defaults.get_hookimpls() if own.trylast]
        asked = (plugin for plugin in self.plugins if only is None or plugin.is_bundled or plugin.name in only)
        for plugin in sorted(asked, key=lambda plugin: any(plugin.module is own for own in last)):
            with blame(f"The hook miles_defaults of {plugin}"):
                for result in self._call(plugin, "miles_defaults", given=given):
                    for key, value in result.items():
                        if key not in self.catalog.by_key:
                            raise InputError(f"The {plugin} has a default for {key}, which is not a setting.")
                        defaults[key] = self.catalog.by_key[key].convert(value)
        return defaults

    def add_reward_function(self, path: str) -> None:
        """Make a candidate of the reward that is named by a dotted path, unless there is one of that name."""
        if "." in path.replace(":", ".") and all((own.slot, own.name) != ("reward", path) for own in self.candidates):
            for plugin in reversed(self.plugins):
                with blame(f"The hook miles_reward_function of {plugin}"):
                    for provider in self._call(plugin, "miles_reward_function", path=path):
                        return self._add_candidate(provider, "miles_reward", plugin, is_function=True)

    def _call(self, plugin: Plugin, hook: str, **arguments: Any) -> list[Any]:
        # One plugin at a time, so that each result and each error has an owner.
        if all(own.plugin is not plugin.module for own in getattr(self._manager.hook, hook).get_hookimpls()):
            return []
        others = [other.module for other in self.plugins if other is not plugin]
        caller = self._manager.subset_hook_caller(hook, others)
        results = caller(**arguments)
        if not arguments and len(results) < len(caller.get_hookimpls()):
            raise InputError(f"{hook} returned None. Is a `return` missing? To offer nothing, return [].")
        return [item for result in results for item in (result if isinstance(result, list | tuple) else [result])]

    def _add_with_requirements(self, plugin: Plugin, wanted_by: tuple[Plugin, ...]) -> None:
        if any(plugin.module is other.module for other in wanted_by):
            circle = " requires ".join(map(str, [*wanted_by, plugin]))
            raise InputError(f"The {circle}. Remove one of these from its MILES_REQUIRES.")
        for requirement in plugin.requirements:
            try:
                required = load_plugin(requirement)
            except InputError as error:
                raise InputError(f"The {plugin} requires the plugin {requirement.value}. {error}") from error
            self._add_with_requirements(required, (*wanted_by, plugin))
        self._add(plugin)

    def _add(self, plugin: Plugin) -> None:
        if any(known.module is plugin.module for known in self.plugins):
            return
        try:
            if not isinstance(plugin.module, Hashable):
                raise InputError(
                    "pluggy needs a plugin that can be hashed. Use a module, or an object of a plain class."
                )
            self._add_slots(plugin)
            self._check_hooks(plugin)
            # A user's own plugin may be called data or torch too.
            self._manager.register(plugin.module, f"bundled {plugin.name}" if plugin.is_bundled else plugin.name)
            self.plugins.append(plugin)
            for hook in dict.fromkeys(slot.hook for slot in self._slots.values()):
                for provider in self._call(plugin, hook) if hasattr(self._manager.hook, hook) else ():
                    self._add_candidate(provider, hook, plugin)
            for command in self._call(plugin, "miles_commands"):
                self._add_command(command, plugin)
            for name, slot in plugin.slots.items():
                if slot.key not in self.catalog.by_key:
                    raise InputError(f"its slot {name!r} is chosen by {slot.key}, which is not a setting.")
        except (InputError, pluggy.PluginValidationError) as error:
            raise InputError(f"Cannot load {plugin}: {error}") from error
        except (Exception, SystemExit) as error:
            raise InputError(f"Cannot load {plugin}: it {import_failure(error)}") from error

    @property
    def _hooks(self) -> set[str]:
        return {*HOOKS, *(slot.hook for slot in self._slots.values())}

    def _add_slots(self, plugin: Plugin) -> None:
        for name, slot in plugin.slots.items():
            if name in self._slots or slot.hook in self._hooks:
                raise InputError(f"there already is a slot {name!r} or a hook {slot.hook}.")
        self._slots |= plugin.slots

    def _check_hooks(self, plugin: Plugin) -> None:
        """Refuse what pluggy would accept and then ignore."""
        found = bool(plugin.requirements)
        for attribute in dir(plugin.module):
            options = self._manager.parse_hookimpl_opts(plugin.module, attribute)
            if options is None:
                if attribute in self._hooks:
                    raise InputError(f"{attribute} lacks the decorator @hookimpl.")
                continue
            found = True
            function, hook = getattr(plugin.module, attribute), options.get("specname") or attribute
            if hook not in self._hooks and not options.get("optionalhook"):
                hint = suggestion(hook, self._hooks) + " If another plugin adds it, name that in MILES_REQUIRES."
                raise InputError(f"there is no hook {hook}.{hint}")
            if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
                raise InputError(f"{attribute} is async. A hook is a plain function; what it provides may be async.")
            if options.get("wrapper") or options.get("hookwrapper"):
                raise InputError(f"{attribute} is a wrapper, which these hooks do not take. Offer a provider instead.")
            for parameter in inspect.signature(function).parameters.values():
                if parameter.default is not parameter.empty:
                    raise InputError(f"{attribute} would never be passed {parameter.name}. Remove its default.")
        if not found:
            package = f"miles-plugin-{plugin.name.replace('_', '-')}"
            is_module = not (plugin.package or plugin.file or plugin.is_object)
            hint = f" If that module is a library, install its plugin, by convention {package}." if is_module else ""
            raise InputError(f"it has no function with the decorator @hookimpl.{hint}")

    def _add_candidate(self, provider: object, hook: str, plugin: Plugin, is_function: bool = False) -> None:
        if not isinstance(provider, Provider):
            raise InputError(f"{hook} must return a Provider or a list of them, not {provider!r}.")
        slots = [name for name, slot in self._slots.items() if slot.hook == hook]
        slot = provider.slot or (slots[0] if len(slots) == 1 else None)
        if slot not in slots:
            raise InputError(f"{provider.name!r} from {hook} needs slot= one of {', '.join(slots)}.")
        _check_factory(provider)
        candidate = Candidate(provider, slot, plugin, self._slots[slot], is_function)
        self._make_way(slot, candidate.name, candidate.sections, plugin)
        for known in self.candidates:
            if known.slot == slot and known.name == candidate.name:
                raise InputError(
                    f"{known.plugin} already has a {slot} named {candidate.name!r}. Load only one, or rename one."
                )
            are_defaults = known.provider.default and provider.default and known.plugin is plugin
            if known.slot == slot and are_defaults and not candidate.rules.many:
                raise InputError(f"it marks both {known.name!r} and {candidate.name!r} as the default {slot}.")
        self._add_sections(candidate.sections, plugin)
        for key in (key for key in provider.enabling_keys if key not in self.catalog.by_key):
            raise InputError(f"{provider.name!r} is enabled by {key}, which is not a setting.")
        self.candidates.append(candidate)

    def _add_command(self, command: object, plugin: Plugin) -> None:
        if not isinstance(command, Command):
            raise InputError(f"miles_commands must return a Command or a list of them, not {command!r}.")
        self._make_way("command", command.name, sections_named(command.reads), plugin)
        if command.name in (*self.commands, "train", "eval", "export", "plugins", "doctor", "new-plugin"):
            raise InputError(f"there already is a command {command.name!r}.")
        self._add_sections(sections_named(command.reads), plugin)
        self.commands[command.name], self.command_owners[command.name] = command, plugin

    def _make_way(self, slot: str, name: str, sections: dict[str, type], plugin: Plugin) -> None:
        """So a new bundled feature breaks no plugin that had such an obvious name first."""
        if plugin.is_bundled:
            return

        def is_withdrawn(own: tuple[str, str], section: str | None, owner: Plugin) -> bool:
            if owner is plugin or not (
                own == (slot, name) or (section and self.catalog.is_in_the_way(section, sections))
            ):
                return False
            if section:
                self.catalog.remove(section)
            return True

        for known in [own for own in self.candidates if own.provider.gives_way]:
            if is_withdrawn((known.slot, known.name), known.section, known.plugin):
                self.candidates.remove(known)
        for command in [own for own in self.commands.values() if own.gives_way]:
            section = next(iter(sections_named(command.reads)), None)
            if is_withdrawn(("command", command.name), section, self.command_owners[command.name]):
                del self.commands[command.name], self.command_owners[command.name]

    def _add_sections(self, sections: dict[str, type], plugin: Plugin) -> None:
        for name, settings_class in sections.items():
            self.catalog.add(name, settings_class, str(plugin), None if plugin.is_bundled else plugin.name)
