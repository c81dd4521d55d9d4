"""The bytes that cross the wire, as a share of native DDP's, on CPU ranks with Gloo.

    make benchmark-bytes

They are counted at the loopback interface, so nothing else may use it: the Makefile gives the
program a network namespace of its own. Counts have no noise, so ranks may outnumber cores.
"""

import argparse
import os
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks import rivals
from benchmarks.workloads import WORKLOADS, Step, Workload
from flexreduce._build import load

WARM_UP_STEPS = 4
DEFAULT_WORKLOADS = ["dense", "drop-same", "drop", "tasks", "bert", "bert-all-rows", "gpt2"]


def _bytes_on_loopback() -> int:
    """Every rank reads the counter while no rank sends."""
    dist.barrier()
    lines = Path("/proc/net/dev").read_text().splitlines()
    count = next(int(line.split(":")[1].split()[0]) for line in lines if "lo:" in line)
    dist.barrier()
    return count


def _bytes_per_step(rival: rivals.Rival, workload: Workload, steps: int, is_light: bool) -> float:
    def run(numbers: range, is_light: bool) -> int:
        for number in numbers:
            rival.time_step(
                workload, Step(number, dist.get_rank(), 1, torch.device("cpu"), is_light)
            )
        return _bytes_on_loopback()

    before = run(range(WARM_UP_STEPS), is_light)
    return (run(range(WARM_UP_STEPS, WARM_UP_STEPS + steps), is_light) - before) / steps


def _print_row(rank: int, world: int, store: str, workload: Workload, steps: int) -> None:
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world)
    torch.manual_seed(0)
    module, is_changing = workload.build(), workload.graph == "unused"
    # Native DDP sends the same bytes whatever its other flags, its batch and its graph are.
    native = rivals.native(module, {"find_unused_parameters": is_changing})
    theirs = _bytes_per_step(native, workload, 1, is_light=True)
    del native
    ours = _bytes_per_step(rivals.flexible(module), workload, steps if is_changing else 2, False)
    if rank == 0:
        cells = f"{world} | {theirs / 1e6:,.0f} | {ours / 1e6:,.0f} | {ours / theirs:.2f}"
        print(f"| {workload.title} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=DEFAULT_WORKLOADS)
    parser.add_argument("--ranks", nargs="+", type=int, default=[4, 8])
    parser.add_argument("--steps", type=int, default=100, help="counted steps of a changing graph")
    arguments = parser.parse_args()
    os.environ.update(FLEXREDUCE_SHM="0", GLOO_SOCKET_IFNAME="lo")
    warnings.filterwarnings("ignore", message="flexreduce: no rank has had a gradient")
    torch.set_num_threads(1)
    load()
    print("| Workload | Ranks | Native, MB a step | FlexDDP | Share |")
    print("|---" * 5 + "|", flush=True)
    for name in arguments.only:
        for world in arguments.ranks:
            with tempfile.TemporaryDirectory() as folder:
                row = (world, f"{folder}/store", WORKLOADS[name], arguments.steps)
                torch.multiprocessing.start_processes(_print_row, row, world, start_method="fork")


if __name__ == "__main__":
    main()
