"""Times FlexDDP against native DDP's best flags, and writes a table, JSON and a chart.

    torchrun --standalone --nproc-per-node 2 -m benchmarks.run

It also runs under multi-node torchrun, and uses GPUs if there is one for each rank.
"""

import argparse
import importlib.util
import json
import os
import platform
import sys
import time
import warnings
from dataclasses import asdict
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks import output
from benchmarks.measuring import Plan, measure
from benchmarks.workloads import WORKLOADS, Step
from flexreduce._doctor import init_process_group


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="workloads to run")
    add("--tokens", type=int, default=32, help="per rank and step, for the synthetic workloads")
    add("--steps", type=int, default=60, help="timed steps; a quarter for real architectures")
    add("--screening-steps", type=int, default=5, help="timed steps for each native setting")
    add("--link-gbit", type=float, help="the link's speed, for the floor")
    add("--out", type=Path, default=Path("benchmark-results"), help="folder for JSON and chart")
    arguments = parser.parse_args()
    if min(arguments.tokens, arguments.steps, arguments.screening_steps) < 1:
        parser.error("--tokens, --steps and --screening-steps must be at least 1")
    if "RANK" not in os.environ:
        parser.error("start it with torchrun --standalone --nproc-per-node 2 -m benchmarks.run")
    return arguments


def describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {os.cpu_count()} cores"


def main() -> None:
    arguments, started = parse_arguments(), time.monotonic()
    warnings.filterwarnings("ignore", message="flexreduce: no rank has had a gradient")
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", "1")))
    device = init_process_group()
    rank, world = dist.get_rank(), dist.get_world_size()
    hosts = world // int(os.environ.get("LOCAL_WORLD_SIZE", world))

    def progress(text: str) -> None:
        if rank == 0:
            print(f"[{time.monotonic() - started:4.0f} s] {text}", file=sys.stderr, flush=True)

    first = Step(0, rank, arguments.tokens, device)
    plan = Plan(
        first, arguments.steps, arguments.screening_steps, hosts == 1, arguments.link_gbit, progress
    )
    results = []
    for name in arguments.only:
        results.append(result := measure(WORKLOADS[name], plan))
        progress(f"{result.title}: {result.ratio:.2f} of the baseline's overhead")

    if rank == 0:
        place = "one host" if hosts == 1 else f"{hosts} hosts"
        via = results[0].transport.replace("_", " ")
        via = f"{arguments.link_gbit:g} Gbit/s" if arguments.link_gbit else via
        run = {
            "setting": f"{world} {device.type.upper()} ranks, {place}, {via}",
            "machine": f"{describe_machine(device)}, torch {torch.__version__}",
            "tokens": arguments.tokens,
            "steps": arguments.steps,
            "results": [asdict(result) for result in results],
        }
        print(output.table(run))
        arguments.out.mkdir(parents=True, exist_ok=True)
        (arguments.out / "results.json").write_text(json.dumps(run, indent=1) + "\n")
        if importlib.util.find_spec("matplotlib"):
            output.draw([run], arguments.out / "chart.png")
        else:
            progress("No chart, since matplotlib is not installed")
        progress(f"Saved in {arguments.out}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
