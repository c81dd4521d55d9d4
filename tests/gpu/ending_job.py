"""One rank of a job whose rank 1 leaves rank 0 with collectives in flight.

ending_job.py RANK STORE_FILE {dies,drops-wrapper,stalls} {destroy,exit}
"""

import faulthandler
import gc
import os
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist

from flexreduce import RankLostError
from gpu.devices import prepare_device
from support.oracle import Subject

rank, (store, fault, ending) = int(sys.argv[1]), sys.argv[2:]
signal.signal(signal.SIGINT, signal.default_int_handler)
prepare_device(rank, 2)
dist.init_process_group("nccl", store=dist.FileStore(store, 2), rank=rank, world_size=2)
subject = Subject(rank, 2)
subject.check_steps(5)  # The plan now stands, so buckets leave before the hosts meet.
subject.raw.zero_grad()

if rank == 1:
    if fault == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "drops-wrapper":  # Like a death that NCCL does not notice.
        del subject
        gc.collect()
    time.sleep(300)

faulthandler.dump_traceback_later(30, exit=True)  # The ranks are up, so the time counts from here.
if fault == "stalls":
    threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    subject.run()
except (RankLostError, KeyboardInterrupt) as error:
    time.sleep(0.1)  # A second KeyboardInterrupt would be raised here.
    print(f"caught {type(error).__name__}", flush=True)
print(f"the device answers {torch.ones(()).item()}", flush=True)
if ending == "destroy":
    dist.destroy_process_group()
