"""An OpenEnv server for tasks in the folder format of terminal-bench-2."""

OPTIONS_VARIABLE = "MILES_TERMINAL_OPTIONS"
