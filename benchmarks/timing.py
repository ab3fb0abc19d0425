"""One clock for the benchmarks."""

import os
import time

from credalpc.engine.threads import thread_count

THREADS = thread_count(None)


def _processor_time():
    children = os.times()
    return time.process_time() + children.children_user + children.children_system


#: On one thread, processor time is the same figure without the noise of other jobs.
CLOCK = _processor_time if THREADS == 1 else time.perf_counter


def seconds(function, patience=0.05, most=50):
    """The shortest of some calls: as many as fit in ``patience`` seconds, and two unless the first is long."""
    times = []
    while len(times) < most and (sum(times) < patience or (len(times) < 2 and sum(times) < 4 * patience)):
        start = CLOCK()
        function()
        times.append(CLOCK() - start)
    return min(times)
