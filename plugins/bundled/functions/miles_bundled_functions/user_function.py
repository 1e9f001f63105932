"""Loading a function, and checking that it can be called as its flag says."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from miles_core import InputError, RunContext, load_function


class Arguments:
    """The run's settings, read-only, under the names of their flags: `args.rollout_temperature`."""

    def __init__(self, context: RunContext) -> None:
        vars(self).update({flag[2:].replace("-", "_"): value for flag, value in context.flags.items()})

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("args is read-only")


@dataclass(frozen=True)
class Signature:
    flag: str
    parameters: tuple[str, ...]
    upstream_parameters: tuple[str, ...] = ()
    """These names give away a function that was written for upstream's different signature."""
    why_not_upstream: str = ""
    may_be_async: bool = True

    def load(self, path: str | None) -> Callable[..., Any]:
        if path is None:
            raise InputError(f"Give the function with {self.flag}.")
        function: Callable[..., Any] = load_function(path, self.flag)
        wanted = f"a function fn({', '.join(self.parameters)})"
        if inspect.isclass(function):
            raise InputError(f"{self.flag} {path} is a class. Give {wanted}, or write a plugin to keep state.")
        if inspect.iscoroutinefunction(function) and not self.may_be_async:
            raise InputError(f"{self.flag} {path} is async, but is called in the trainer. Give a plain function.")
        try:
            signature = inspect.signature(function)
        except ValueError:
            return function  # A function written in C may have none.
        if {"completions", "completion_ids"} & signature.parameters.keys():
            raise InputError(f"{self.flag} {path} is a reward function for TRL. Give it with --trl-reward-funcs.")
        if set(self.upstream_parameters) & signature.parameters.keys():
            raise InputError(
                f"{self.flag} {path} has upstream Miles's signature. {self.why_not_upstream} Give {wanted}."
            )
        try:
            signature.bind(*self.parameters)
        except TypeError as error:
            raise InputError(f"{self.flag} {path} must be {wanted}: {error}. {self.why_not_upstream}".strip()) from None
        return function

    def bind(self, path: str | None, context: RunContext) -> "partial[Any]":
        """Return the function, with `args` filled in."""
        return partial(self.load(path), Arguments(context))
