"""The one error that a build raises."""


class BuildError(RuntimeError):
    """The extension cannot be compiled or loaded. The message names the cure."""
