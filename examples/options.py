"""The command line that the examples share."""

import argparse
from pathlib import Path


def parse_options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a very short run, only to check that the example works")
    parser.add_argument("--output", type=Path, default=Path("output"), help="the folder for pictures (default: output)")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    return options
