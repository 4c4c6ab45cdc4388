"""Runs the benchmarks sequentially, each in its own process, and prints their tables."""

import subprocess
import sys

from common import CHECKOUT, parse_arguments

SCRIPTS = ("interfaces", "hls4ml_builds", "onnxruntime_rates", "scaling", "sharing", "firmware", "fpga", "da4ml_area")


def main():
    models_directory, _ = parse_arguments(__doc__)
    failed_scripts = []
    for script in SCRIPTS:
        print(f"\n## {script}", flush=True)
        if subprocess.run([sys.executable, CHECKOUT / f"bench/{script}.py", models_directory]).returncode:
            failed_scripts.append(script)
    sys.exit(f"These benchmarks failed: {', '.join(failed_scripts)}" if failed_scripts else 0)


if __name__ == "__main__":
    main()
