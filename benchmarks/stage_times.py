"""Run `dvc repro` in the current folder, and print how long each stage took."""

import itertools
import re
import subprocess
import time

STAGE = re.compile(r"Running stage '(.+)':|Stage '.+' didn't change")


def main() -> None:
    starts: list[tuple[str | None, float]] = []
    with subprocess.Popen(["dvc", "repro"], stdout=subprocess.PIPE, text=True) as dvc:
        for line in dvc.stdout or ():
            print(line, end="", flush=True)
            if found := STAGE.match(line):
                starts.append((found[1], time.perf_counter()))
    starts.append((None, time.perf_counter()))
    for (stage, started), (_, ended) in itertools.pairwise(starts):
        if stage:
            print(f"{stage:<20} {ended - started:7.1f} s")
    print(f"{'all':<20} {starts[-1][1] - starts[0][1]:7.1f} s")
    raise SystemExit(dvc.returncode)


if __name__ == "__main__":
    main()
