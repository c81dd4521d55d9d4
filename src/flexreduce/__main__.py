"""``python -m flexreduce build | doctor | run``."""

import argparse
import sys


def _build(into_package: bool) -> int:
    from flexreduce._build import BuildError, build, copy_build

    try:
        print(copy_build() if into_package else build())
    except (BuildError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def main() -> int:
    argv = sys.argv[1:]
    if argv[:1] == ["run"]:  # What follows belongs to the script.
        from flexreduce.integrations import launcher

        launcher.main(argv[1:])
    parser = argparse.ArgumentParser(prog="flexreduce")
    commands = parser.add_subparsers(dest="command", required=True)
    build = commands.add_parser("build", help="compile now, and print where the result is")
    build.add_argument(
        "--into-package",
        action="store_true",
        help="keep it in the installed package, where it serves every user of an image",
    )
    commands.add_parser("doctor", help="check the set-up; under a launcher, on every rank")
    commands.add_parser("run", help="run a script with FlexDDP in place of DDP")
    arguments = parser.parse_args(argv)
    try:
        import torch  # noqa: F401
    except ImportError as error:
        print(f"flexreduce needs torch ({error}): run pip install torch", file=sys.stderr)
        return 1
    if arguments.command == "build":
        return _build(arguments.into_package)
    from flexreduce._doctor import examine

    return examine()


if __name__ == "__main__":
    sys.exit(main())
