import argparse
from pathlib import Path

from benchmarks.fit_costs.fit import fit
from benchmarks.fit_costs.measure import measure


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fit_costs")
    commands = parser.add_subparsers(dest="command", required=True)
    measuring = commands.add_parser("measure", help="time the candidates on this GPU")
    measuring.add_argument("file", type=Path)
    measuring.add_argument("--seconds", type=float, default=300, help="after which no case is begun")
    measuring.add_argument("--first", type=int, default=0, help="the case to begin with")
    fitting = commands.add_parser("fit", help="report the regret before and after a fit")
    fitting.add_argument("files", type=Path, nargs="+")
    fitting.add_argument("--write", action="store_true", help="rewrite gemm_amax/_core/cost_table.py")
    options = parser.parse_args()
    if options.command == "measure":
        measure(options.file, options.seconds, options.first)
    else:
        fit(options.files, options.write)


if __name__ == "__main__":
    main()
