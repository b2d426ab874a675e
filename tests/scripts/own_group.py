"""Trains against plain PyTorch in a job that srun started, or with --adopt in a group of the script's own."""

import os
import sys

import torch
import torch.distributed as dist
from nets import Lm, next_token, tokens
from twins import Twins

import swaprt

if "--adopt" in sys.argv:
    os.environ["NCCL_HOSTID"] = os.environ["RANK"]  # the ranks may share a GPU, and this group connects at once
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl", device_id=device)
job = swaprt.init()
with Twins(lambda: Lm(tied=True), next_token, tokens(), tolerance=1e-3, schedule="zero-bubble") as twins:
    twins.train(tokens(), tokens())
    twins.check_state_dict()
ranks = torch.ones((), device=job.device)
dist.all_reduce(ranks)
print(f"trained on {job.device.type} with {ranks:.0f} ranks")
if "--adopt" in sys.argv:
    dist.destroy_process_group()
