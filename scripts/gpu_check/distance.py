"""TCP over a long cable, with nothing set and with the wan profile."""

from collections.abc import Iterator

from .benchmark import MIB, Benchmark, row, tuned_socket
from .hosts import RAILS, make_hosts
from .timed_jobs import DEFAULT_BRAID, DEFAULT_SOCKET, connect, take_warm_turns

SIZES = {"all_reduce": 256 * MIB, "sendrecv": 64 * MIB, "broadcast": 128 * MIB}
# TCP shrinks its windows while a job waits for its turn, and needs many round trips to open them.
WARM_UP_SECONDS = {2: 0.2, 20: 1.0}


def distance_table(benchmark: Benchmark) -> Iterator[str]:
    yield row(
        "Round trip",
        "Test",
        "Braid, GB/s",
        "Default Socket",
        "Ratio",
        "Braid, wan profile",
        "Ratio",
        "Best Socket",
        "Ratio",
    )
    profiled, delay_line = benchmark.with_profile("wan"), benchmark.delay_line()
    tuned = [tuned_socket(*shape, profiled.settings, "") for shape in ((2, 2), (2, 4))]
    for round_trip in WARM_UP_SECONDS:
        with (
            make_hosts() as hosts,
            hosts.plug_long(RAILS[0], delay_line, round_trip),
            benchmark.collectives(hosts, [DEFAULT_BRAID, DEFAULT_SOCKET, profiled, *tuned]) as jobs,
        ):
            for operation, size in SIZES.items():
                connect(jobs, operation, size // 8)
                warm_time = WARM_UP_SECONDS[round_trip]
                turns = take_warm_turns(jobs, operation, size, benchmark.rounds, warm_time)
                ours, plain, own, *rest = (size / seconds / 1e9 for seconds in turns)
                name = f"{operation}, {round_trip} ms"
                yield row(
                    f"{round_trip} ms",
                    f"{operation}, {size // MIB} MiB",
                    f"{ours:.2f}",
                    f"{plain:.2f}",
                    benchmark.ratio(f"{name}, nothing set, to default", ours / plain),
                    f"{own:.2f}",
                    benchmark.ratio(f"{name}, wan profile, to default", own / plain),
                    f"{max(rest):.2f}",
                    benchmark.ratio(f"{name}, wan profile, to tuned", own / max(rest)),
                )
