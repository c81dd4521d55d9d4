"""Where builds are kept, and how processes share them without seeing half of one."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from .errors import BuildError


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
def _locked(path: Path) -> Iterator[bool]:
    """Holds a lock that the kernel drops when its holder dies. Yields whether there is one."""
    with open(path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            held = True
        except OSError:  # Some cluster file systems have no locks: each process then builds.
            held = False
        try:
            yield held
        finally:
            if held:  # Closing is not enough if another thread has forked meanwhile.
                fcntl.flock(file, fcntl.LOCK_UN)


def produce(target: Path, make: Callable[[Path], None]) -> Path:
    """Unless `target` exists, has `make` write it in a scratch folder and renames it into place."""
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name}.scratch-"
    with _locked(target.with_name(f".{target.name}.lock")) as held:
        if target.exists():
            return target
        if held:
            for abandoned in target.parent.glob(prefix + "*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(
            prefix=prefix, dir=target.parent, ignore_cleanup_errors=True
        ) as scratch:
            draft = Path(scratch) / target.name
            make(draft)
            with open(draft, "rb") as file:
                os.fsync(file.fileno())  # Or a power cut could leave an empty file in place.
            draft.replace(target)
    return target
