"""Timing on whatever device JAX finds."""

import os
import platform
import statistics
import time

import jax


def describe_machine():
    device = jax.devices()[0]
    name = (
        f"{os.cpu_count()}-core {platform.machine()} CPU"
        if device.platform == "cpu"
        else device.device_kind
    )
    return f"{name}, JAX {jax.__version__}"


def median_seconds(calls, repeats):
    """Each call's median time after a warm-up. The calls take turns, so noise hits them alike."""
    times = [[] for _ in calls]
    for _ in range(1 + repeats):
        for call, record in zip(calls, times, strict=True):
            start = time.perf_counter()
            jax.block_until_ready(call())
            record.append(time.perf_counter() - start)
    return [statistics.median(record[1:]) for record in times]
