"""Timing rivals in turns, so that a drift in the machine's speed meets them all alike."""

import statistics
import time


def take_turns(measures, rounds, rest=0.0):
    """What each of `measures` gives in each round, as a list for each. `rest` is a pause before every round."""
    records = [[] for _ in measures]
    for _ in range(rounds):
        time.sleep(rest)
        for measure, record in zip(measures, records):
            record.append(measure())
    return records


def one_turn(function, seconds=0.0, calls=1):
    """The median time of a call, over at least so many seconds and so many calls."""
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < calls or time.perf_counter() < deadline:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def median_times(functions, rounds, seconds=0.0, calls=1, rest=0.0):
    """For each function, the median of its turns."""
    measures = [lambda function=function: one_turn(function, seconds, calls) for function in functions]
    return [statistics.median(record) for record in take_turns(measures, rounds, rest)]
