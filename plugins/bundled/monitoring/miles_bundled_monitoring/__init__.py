"""Watching a run: the console and its warnings, the trackers, and the command `report`."""

from miles_bundled_monitoring import trackers
from miles_bundled_monitoring.console import Console
from miles_bundled_monitoring.report.command import ReportSettings, write_report
from miles_core import Command, Config, Provider, hookimpl


@hookimpl
def miles_observer() -> list[Provider]:
    console = Provider("console", Console, default=True, help="Progress, and warnings that say what to do.")
    return [console, *trackers.PROVIDERS]


@hookimpl
def miles_commands() -> Command:
    return Command(
        "report",
        write_report,
        arguments=("RUN_DIR...",),
        reads=(ReportSettings,),
        help="Write a page with the curves and episodes of runs, finished or not.",
    )


@hookimpl
def miles_check_config(config: Config) -> None:
    trackers.check(config)
