"""python -m tools.fingerprint [take] FILE | compare A B | dump FOLDER"""

import argparse
import json
import sys
from pathlib import Path

from tools.fingerprint import compare

DEFAULT_ARCHS = ("sm_90a", "sm_100a", "sm_120a")  # sm_103a and sm_121a have the sources of the last two


def _take(options: argparse.Namespace) -> int:
    from tools.fingerprint import kernels, plans

    libraries = {arch: kernels.libraries(arch, options.only) for arch in options.arch}
    described = {
        arch: {label: kernels.describe(path) for label, path in paths.items()}
        for arch, paths in libraries.items()
    }
    recorded = {} if options.no_plans else plans.record(libraries, options.problems)
    options.file.parent.mkdir(parents=True, exist_ok=True)
    options.file.write_text(json.dumps({"only": options.only, "kernels": described, "plans": recorded}))
    kernel_count, plan_count = (sum(map(len, each.values())) for each in (described, recorded))
    print(f"{options.file}: {kernel_count} kernels, {plan_count} plans")
    return 0


def _write_listings(change: compare.Change, folder: Path) -> None:
    from tools.fingerprint import listings
    from tools.fingerprint.cubin import Cubin

    for name, side in (("a", change.before), ("b", change.after)):
        if side:
            cubin = Cubin(Path(side["library"]).read_bytes())
            listings.write_sass(cubin, folder / name / change.arch / change.label)


def _compare(options: argparse.Namespace) -> int:
    a, b = (json.loads(file.read_text()) for file in (options.a, options.b))
    changes, count = list(compare.kernel_changes(a, b)), compare.count_kernels(a, b)
    for change in changes:
        print(change)
        if options.sass:
            _write_listings(change, options.sass)
    plans = compare.plan_changes(a, b)
    for heading, lines in plans.items():
        print(f"{heading}: {len(lines)} plans", *lines[: options.examples], sep="\n    ")
    print(f"{count} kernels compared: {len(changes)} differ")
    print(f"{len(compare.shared_plans(a, b))} plans compared: {sum(map(len, plans.values()))} differ")
    return int(bool(changes or plans) or not count)


def _dump(options: argparse.Namespace) -> int:
    from tools.fingerprint import kernels, listings

    for arch in options.arch:
        for label, config in kernels.chosen(arch, options.only).items():
            listings.write_both(config, arch, options.folder / arch / label)
            print(options.folder / arch / f"{label}.ptx")
    return 0


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m tools.fingerprint")
    commands = parser.add_subparsers(required=True)
    choice = argparse.ArgumentParser(add_help=False)
    choice.add_argument("--arch", nargs="+", default=DEFAULT_ARCHS)
    choice.add_argument("--only", default="", metavar="REGEX", help="the kernels whose labels have a match")

    take = commands.add_parser("take", parents=[choice], help="write this tree's fingerprint (the default)")
    take.add_argument("file", type=Path)
    take.add_argument("--no-plans", action="store_true", help="only the machine code")
    take.add_argument("--problems", default="", metavar="REGEX", help="the plans whose labels have a match")
    take.set_defaults(run=_take)

    both = commands.add_parser("compare", help="say what differs, and exit with 1 if anything does")
    both.add_argument("a", type=Path)
    both.add_argument("b", type=Path)
    both.add_argument("--sass", type=Path, metavar="FOLDER", help="list the kernels that differ in a/ and b/")
    both.add_argument("--examples", type=int, default=2, help="plans to show for each kind of difference")
    both.set_defaults(run=_compare)

    dump = commands.add_parser("dump", parents=[choice], help="write this tree's PTX and SASS")
    dump.add_argument("folder", type=Path)
    dump.set_defaults(run=_dump)

    if arguments and arguments[0] not in (*commands.choices, "-h", "--help"):
        arguments = ["take", *arguments]
    options = parser.parse_args(arguments)
    return options.run(options)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
