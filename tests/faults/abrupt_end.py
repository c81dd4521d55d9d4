"""Trains, and leaves Python with everything still alive: at the end, or on Ctrl-C in a wait."""

import os
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist

from flexreduce import FlexDDP

signal.signal(signal.SIGINT, signal.default_int_handler)
dist.init_process_group("gloo")
model = FlexDDP(torch.nn.Linear(64, 64), stall_seconds=1)
for _ in range(5):
    model(torch.randn(64)).sum().backward()
if sys.argv[1] == "return":
    print("ended by return")
elif dist.get_rank() == 1:
    time.sleep(6)
else:
    threading.Timer(2, os.kill, [os.getpid(), signal.SIGINT]).start()
    try:
        model(torch.randn(64)).sum().backward()
    except KeyboardInterrupt:
        print("ended by interrupt")
