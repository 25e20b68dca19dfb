"""One rank of `support.in_processes`."""

import datetime
import importlib
import pickle
import sys
from pathlib import Path

import torch.distributed as dist

if __name__ == "__main__":
    folder, rank, ranks = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    module, name, args = pickle.loads((folder / "job").read_bytes())
    timeout = datetime.timedelta(seconds=240)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=ranks, rank=rank)
    (folder / f"result{rank}").write_bytes(pickle.dumps(getattr(importlib.import_module(module), name)(*args)))
    dist.destroy_process_group()
