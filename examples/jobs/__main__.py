import sys

import recut
from examples.jobs import NAMES, find_job

for name in sys.argv[1:] or NAMES:
    print(name)
    # A GPU is asked for its size, and needs no device_memory.
    find_job(name)(lambda model: recut.apply(model, budget="auto", device_memory="128MiB"), 5)
