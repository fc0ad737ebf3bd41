"""Expected failures. Each message gives the cause and the remedy; the CLI prints it without a traceback."""


class InputError(Exception):
    """An argument or a file is wrong. Exit status 2."""


class EnvironmentFailure(Exception):
    """The network, the disk or memory failed. Exit status 3."""
