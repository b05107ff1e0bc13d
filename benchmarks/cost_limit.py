"""Compare `fit --max-macs` with one network of that cost that gets all the time, and with an ensemble of those."""

import argparse
import json
import sys
import tempfile
from itertools import product
from pathlib import Path

from timing import timed

from menndl.store.model_file import read_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+", help="each with a test set")
    parser.add_argument("--max-macs", type=int, default=1_000_000)
    parser.add_argument("--time", default="1m")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    arguments = parser.parse_args()
    print("| Data | Seed | Model | Test, % | Multiply-adds | Seconds |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "settings.toml")).write_text(f"[space]\nmax_macs = {arguments.max_macs}")
        ways = {
            "fit --max-macs": ("--max-macs", arguments.max_macs),
            "one network": ("--max-macs", arguments.max_macs, "--networks", 1),
            "ensemble": ("--config", config),
        }
        for data, seed, name in product(arguments.data, arguments.seeds, ways):
            run = Path(tempfile.mkdtemp(dir=folder))
            flags = "--out", run, "--time", arguments.time, "--seed", seed, "--pretrained", "none", "--json", "--quiet"
            output, seconds = timed(sys.executable, "-m", "menndl", "fit", data, *flags, *ways[name])
            macs = sum(member.graph.cost().macs for member in read_model(run / "model.h5").members)
            accuracy = 100 * json.loads(output)["test_accuracy"]
            print(f"| {data.stem} | {seed} | {name} | {accuracy:.2f} | {macs:,} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
