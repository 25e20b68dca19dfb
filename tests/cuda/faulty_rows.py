"""A child process for gpu-check whose rows fail in each way that one can. A row that passes gives its process's id."""

import os
import subprocess
import sys
import time

from benchmarks.gpu_check.processes import serve, verdict


def run_row(name):
    if name == "raises":
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    if name == "crashes":
        os.abort()
    if name == "hangs":
        print("worker", subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
        time.sleep(600)
    return verdict(["a wrong gradient"] if name == "is wrong" else []) | {"process": os.getpid()}


if __name__ == "__main__":
    serve(run_row)
