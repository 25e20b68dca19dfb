"""Backward on another thread, where CUDA runs it."""

from concurrent.futures import ThreadPoolExecutor


def backward_elsewhere(loss, **keywords):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(loss.backward, **keywords).result()
