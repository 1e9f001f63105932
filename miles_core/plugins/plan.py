"""A run's plugins together with its config: all that a process needs to build its providers."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from loguru import logger

from miles_core.config.checks import check_config, check_end
from miles_core.config.files import to_yaml
from miles_core.config.kept import check_keeping_best
from miles_core.config.passed import shown
from miles_core.config.problems import Problems
from miles_core.config.request import Given, Request
from miles_core.config.saving import remember_secrets, unresolved, without_secrets
from miles_core.config.schema import Config
from miles_core.config.settings import FrozenDict
from miles_core.plugins.discovery import Candidate, PluginSet
from miles_core.plugins.importing import add_import_paths, with_files
from miles_core.plugins.loading import Plugin
from miles_core.plugins.resolve import resolve
from miles_core.plugins.resuming import how_to_resume, object_plugin_entry, objects_in
from miles_core.plugins.values import environment_reads, values_of
from miles_core.types.errors import InputError, MilesError
from miles_core.version import __version__

# In `plugin_versions`, this key stands for the core and its bundled plugins.
BUILTIN = "builtin"
# These say where a command reads and writes, not what the run is.
PLACES = ("run.save", "run.load", "run.step", "run.best")
_prepared: list[PluginSet] = []


@dataclass(frozen=True, eq=False)
class Plan:
    plugins: PluginSet
    config: Config
    environment_reads: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """It holds, by key, the values that `${oc.env:...}` went into."""

    @classmethod
    def make(
        cls,
        request: Request,
        plugins: PluginSet,
        slots: Collection[str],
        also_read: Collection[str] = (),
        is_whole: bool = True,
    ) -> Plan:
        problems = Problems(plugins.catalog)
        plan = cls.draft(request, plugins, slots, also_read, is_whole, problems)
        problems.raise_any()
        return plan

    @classmethod
    def draft(
        cls,
        request: Request,
        plugins: PluginSet,
        slots: Collection[str],
        also_read: Collection[str],
        is_whole: bool,
        problems: Problems,
    ) -> Plan:
        """If this adds to the problems, the plan is only good for finding more of them."""
        request, config = resolve(request, plugins, slots, also_read, problems)
        plan = cls(plugins, config, environment_reads(request, values_of(config, plugins.catalog), plugins.catalog))
        plan._remember_secrets()
        add_import_paths(config.run.import_paths)
        problems.check(partial(check_config, config))
        problems.check(partial(check_keeping_best, config))
        if not is_whole:
            return plan
        for plugin in plugins.plugins:
            problems.check(partial(plugins.problems_with, config, plugin))
        # After the plugins, so that a bare `miles train` hears first that it has no model.
        problems.check(partial(check_end, config))
        problems.check(plan._missing_records)
        if not problems:
            plan._warn(request)
        return plan

    def _warn(self, request: Request) -> None:
        for name, version in self.versions.items():
            if str(request.plugin_versions.get(name, version)) != version:
                logger.warning(
                    "The config was written with {} {}; this is {}.", name, request.plugin_versions[name], version
                )
        for plugin in self.plugins.plugins:
            # One that brings the kind of model is at work, and offers that kind a choice in many slots.
            if not plugin.is_bundled and all(own.plugin is not plugin for own in self.chosen("model")):
                self._point_out_unused(plugin)

    def _remember_secrets(self) -> None:
        for key, value in {**self.actual_values, **self.environment_reads}.items():
            remember_secrets(key, value)

    @property
    def records(self) -> dict[str, Candidate]:
        """It holds each record that the run needs from the engine, with a provider that needs it."""
        chosen = self.config.providers
        in_use = (own for own in self.plugins.candidates if own.name in chosen.get(own.slot, ()))
        return {name: own for own in in_use if own.slot != "engine" for name in own.provider.records}

    def _missing_records(self) -> Iterator[str]:
        for engine in () if self.config.train_only else self.chosen("engine"):
            for name, reader in self.records.items():
                if name not in engine.provider.records:
                    known = ", ".join(engine.provider.records) or "nothing"
                    yield f"The {reader} needs the record {name!r}, but the {engine} records {known}."

    def _point_out_unused(self, plugin: Plugin) -> None:
        """A forgotten `default=True` would otherwise leave the bundled provider in its place, in silence."""
        for slot in self.config.providers:
            candidates = [
                candidate
                for candidate in self.plugins.candidates
                if candidate.plugin is plugin and candidate.slot == slot
            ]
            if candidates and not any(
                candidate in self.chosen(slot) or candidate.provider.enabled_by for candidate in candidates
            ):
                logger.warning(
                    "The {} is not in use. To use it, name it in {}.", candidates[0], candidates[0].rules.key
                )

    def chosen(self, slot: str) -> list[Candidate]:
        by_name = {candidate.name: candidate for candidate in self.plugins.candidates if candidate.slot == slot}
        names = self.config.providers.get(slot, ())
        for name in set(names) - by_name.keys():
            raise InputError(
                f"The {slot} {name!r} must run in another process, so its plugin must be a file or module."
            )
        return [by_name[name] for name in names]

    def on_model(self, path: str) -> Plan:
        model = dataclasses.replace(self.config.model, path=path)
        sections = FrozenDict({**self.config.sections, "model": model})
        reads = {key: value for key, value in self.environment_reads.items() if key != "model.path"}
        return Plan(self.plugins, dataclasses.replace(self.config, model=model, sections=sections), reads)

    def prepare_process(self) -> None:
        if self.plugins not in _prepared:
            _prepared[:] = [self.plugins]
            self.plugins.call("miles_worker_setup", config=self.config)

    @property
    def versions(self) -> dict[str, str]:
        return _versions(self.plugins)

    @property
    def actual_values(self) -> dict[str, Any]:
        """It holds every setting that is read, by key. Credentials are among them, so it is not for writing down."""
        return values_of(self.config, self.plugins.catalog)

    @property
    def values(self) -> dict[str, Any]:
        """A checkpoint holds these, which have no credentials. Numbers and fixed settings are resolved."""
        settings, values = self.plugins.catalog.by_key, self.actual_values
        for key, value in self.environment_reads.items():
            if (settings[key].scalar in (str, object) or settings[key].fields) and not settings[key].fixed:
                values[key] = value
        return {key: unresolved(without_secrets(key, value)) for key, value in values.items()}

    @property
    def _plugin_entries(self) -> list[str]:
        loaded = (plugin for plugin in self.plugins.plugins if not plugin.is_bundled)
        return [object_plugin_entry(plugin.name) if plugin.is_object else plugin.name for plugin in loaded]

    @property
    def objects(self) -> dict[str, list[str]]:
        """It names, by key, the Python objects that the run was given and that another program would lack."""
        return objects_in({**self.actual_values, "plugins": self._plugin_entries})

    def how_to_resume(self, folder: Path, changes: Mapping[str, float] | None = None) -> str:
        by_key = self.plugins.catalog.by_key
        return how_to_resume(folder, self.objects, {key: (by_key[key].flag, v) for key, v in (changes or {}).items()})

    @property
    def manifest(self) -> dict[str, Any]:
        """This is the content of `config.yaml`: the plugins, their versions and every setting that is read."""
        manifest: dict[str, Any] = {"plugins": self._plugin_entries, "plugin_versions": self.versions}
        # An unread setting is saved too if a plugin's default would otherwise switch it on again.
        values, catalog = self.actual_values, self.plugins.catalog
        defaults = self.plugins.defaults({key: value for key, value in values.items() if value is not None})
        for key, value in (
            {key: catalog.by_key[key].default for key in defaults if key not in values} | values
        ).items():
            section, name = key.split(".")
            manifest.setdefault(section, {})[name] = without_secrets(key, self.environment_reads.get(key, value))
        return manifest

    def to_yaml(self, with_folders: bool = True) -> str:
        """A saved config leaves the run's folders out, so that it starts a new run unless --load is given."""
        manifest = self.manifest
        if not with_folders:
            manifest["run"] = {name: own for name, own in manifest["run"].items() if f"run.{name}" not in PLACES}
        chosen = [f"# {slot}: {shown(', '.join(names))}\n" for slot, names in self.config.providers.items() if names]
        return "".join(chosen) + to_yaml(manifest)

    def __reduce__(self) -> tuple[Any, ...]:
        """A plugin manager cannot be pickled, so a worker loads the plugins again, but for objects made in Python."""
        left_out = [plugin for plugin in self.plugins.plugins if plugin.is_object]
        for plugin in left_out:
            if hasattr(plugin.module, "miles_worker_setup"):
                raise InputError(f"The {plugin} sets up other processes too, so it must be a file or module.")
        versions = {name: own for name, own in self.versions.items() if all(name != p.name for p in left_out)}
        owners, catalog = set(map(str, left_out)), self.plugins.catalog
        sections = {name: s for name, s in self.config.sections.items() if catalog.sections[name].owner not in owners}
        # Its classes can be found only once the plugins are loaded.
        config = pickle.dumps(dataclasses.replace(self.config, sections=FrozenDict(sections)))
        reads = {key: value for key, value in self.environment_reads.items() if key.partition(".")[0] in sections}
        files = {plugin.name: plugin.file for plugin in self.plugins.plugins if plugin.file}
        return _rebuild, (versions, files, self.config.run.import_paths, config, reads)


def _versions(plugins: PluginSet) -> dict[str, str]:
    return {BUILTIN: __version__} | {plugin.name: plugin.version for plugin in plugins.plugins if not plugin.is_bundled}


def _rebuild(
    versions: dict[str, str],
    files: dict[str, tuple[str, bytes]],
    import_paths: tuple[str, ...],
    config: bytes,
    reads: dict[str, Any],
) -> Plan:
    add_import_paths(import_paths)
    with with_files(files):
        plugins = PluginSet(Given(name) for name in versions if name != BUILTIN)
    for name, version in _versions(plugins).items():
        if version != versions.get(name, version):
            raise MilesError(f"The driver has plugin {name} {versions[name]}, but this worker has {version}.")
    plan = Plan(plugins, pickle.loads(config), reads)
    plan._remember_secrets()
    return plan
