import statistics
import timeit


def seconds_per_call(call, once=False):
    """The median of seven batches, each of at least 30 ms."""
    if once:
        return timeit.timeit(call, number=1)
    calls = 1
    while timeit.timeit(call, number=calls) < 0.03:
        calls *= 2
    return statistics.median(timeit.repeat(call, number=calls, repeat=7)) / calls
