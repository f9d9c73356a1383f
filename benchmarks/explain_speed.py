"""Time the diagnosis of a long log, beside reading it, decoding it and scanning it once.

python benchmarks/explain_speed.py
"""

import re
import statistics
import tempfile
import time
from pathlib import Path

from xla_magics.advice.explain import explain

ERROR = "Ran out of memory in memory space hbm. Used 20.74G of 15.75G hbm.\n"
PROGRESS = "81.5s 204 \x1b[32mEpoch 3\x1b[0m: 41%|████▏     | 410/1000, loss=0.693, memory 7.1G\n"
NEAR_MISS = "Attempting to allocate a signal on exit code 0, out of memory in memory space none\n"
REPEATS = 5

# For each log: its first line, the line that fills it, its last line, and its encoding.
LOGS = {
    "error at the end": ("", PROGRESS, ERROR, "utf-8"),
    "error at the start": (ERROR, PROGRESS, "", "utf-8"),
    "no error": ("", PROGRESS, "", "utf-8"),
    "no error, UTF-16": ("", PROGRESS, "", "utf-16"),
    "near misses on every line": ("", NEAR_MISS, "", "utf-8"),
    "the error on every line": ("", ERROR, "", "utf-8"),
    "one line of digits": ("", "1234567890", "", "utf-8"),
}


def median_seconds(work, *args):
    """Processor time, which other work on the machine does not inflate."""
    times = []
    for _ in range(REPEATS):
        start = time.process_time()
        work(*args)
        times.append(time.process_time() - start)
    return statistics.median(times)


def diagnose(path):
    return explain(path.read_bytes()).to_dict()


def plain_scan(path, encoding):
    return re.findall(r"Used (\S+) of (\S+) hbm", path.read_bytes().decode(encoding))


def main():
    print("| log | 5 MB | 50 MB | plain scan of 50 MB | ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log")
        for name, (first, line, last, encoding) in LOGS.items():
            seconds = []
            for size in (5_000_000, 50_000_000):
                count = size // len(line.encode(encoding.replace("16", "16-le")))
                path.write_bytes((first + line * count + last).encode(encoding))
                seconds.append(median_seconds(diagnose, path))
            small, large = seconds
            plain = median_seconds(plain_scan, path, encoding)
            print(
                f"| {name} | {small:.2f} s | {large:.2f} s | {plain:.2f} s | {large / plain:.1f} |"
            )


if __name__ == "__main__":
    main()
