"""Reads this process's place in its job from the variables that launchers set."""

import os
from typing import NamedTuple


class Place(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int | None  # Not every launcher says.


# SLURM comes last, since it also starts the other launchers. Its variables for a job step are not
# set in the batch script itself, which is no rank.
_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
)


def launched_place() -> Place | None:
    """It is known before a process group exists, and after that is gone."""
    for names in _VARIABLES:
        texts = (os.environ.get(name, "") for name in names)
        rank, size, local_rank, local_size = (int(t) if t.isdigit() else None for t in texts)
        if rank is not None and size is not None:
            return Place(rank, size, local_rank or 0, local_size)
    return None


def launched_size() -> int:
    place = launched_place()
    return place.world_size if place else 1
