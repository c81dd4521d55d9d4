"""Where builds are kept, and how processes share them without seeing half of one."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from .errors import BuildError

_ABANDONED_SECONDS = 24 * 3600


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:20]


def home_cache() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base).absolute() / "flexreduce"


def spare_cache() -> Path:
    """Serves when the home is read-only."""
    return Path(os.environ.get("TMPDIR") or "/tmp").absolute() / f"flexreduce-{os.getuid()}"


def _is_private(folder: Path) -> bool:
    """Code is loaded from the spare cache, so no other user may have planted it."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    mine = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
    return mine and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(mode=0o755, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def readable_caches() -> list[Path]:
    return [home_cache(), spare_cache()] if _is_private(spare_cache()) else [home_cache()]


def writable_cache() -> Path:
    if _is_writable(home_cache()):
        return home_cache()
    if _is_writable(spare_cache()) and _is_private(spare_cache()):
        return spare_cache()
    raise BuildError(
        f"flexreduce can keep its build in neither {home_cache()} nor {spare_cache()}: "
        "set XDG_CACHE_HOME to a folder that you can write to."
    )


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Saves processes from repeating one build. The kernel drops the lock when its holder dies.

    Nothing else may depend on it: on a cluster's file system, locks can be local to each node or
    missing altogether.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a") as file:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            # Closing is not enough if another thread has forked meanwhile.
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)


def _scratch_beside(target: Path) -> tempfile.TemporaryDirectory[str]:
    """A folder of this process's own. Only age shows that another's was left by a killed build."""
    for other in target.parent.glob(".scratch-*"):
        with contextlib.suppress(OSError):
            if time.time() - other.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(other)
    return tempfile.TemporaryDirectory(
        prefix=".scratch-", dir=target.parent, ignore_cleanup_errors=True
    )


def produce(target: Path, make: Callable[[Path], object]) -> Path:
    """Unless `target` exists, has `make` write it in a scratch folder and renames it into place."""
    if target.exists():
        return target
    with _locked(target.with_name(f".{target.name}.lock")):
        if target.exists():
            return target
        with _scratch_beside(target) as scratch:
            draft = Path(scratch) / target.name
            make(draft)
            with open(draft, "rb") as file:
                os.fsync(file.fileno())  # Or a power cut could leave an empty file in place.
            # Another node may have finished first, and on NFS a replaced file is lost to its users.
            if not target.exists():
                draft.replace(target)
    return target
