"""The errors that ranks raise together."""


class SyncError(RuntimeError):
    """The ranks could not agree. Unless it is a `RankLostError`, they are still in step."""


class PeerBackwardError(SyncError):
    """Backward raised on another rank. Call ``zero_grad()`` on every rank, and go on."""


class RankLostError(SyncError):
    """A rank has died, has timed out or is out of step. The wrapper cannot be used again."""
