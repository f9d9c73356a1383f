"""The command line: ``python -m xla_magics explain [FILE]``, and ``run SCRIPT``."""

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence

from xla_magics.advice.explain import explain
from xla_magics.diagnose.input_text import MAX_BYTES, UnreadableInput, check_size

# The exit statuses of `explain`.
DIAGNOSED = 0
NO_OOM_FOUND = 1
BAD_INPUT = 2


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    # The words after `run` are the step's and the script's, so our parser only gives its help.
    if words[:1] == ["run"] and words[1:2] not in (["-h"], ["--help"]):
        from xla_magics.notebook.command import run_script

        return run_script(words[1:])
    return _explain(_parser().parse_args(words))


def _explain(args: argparse.Namespace) -> int:
    """Print the diagnosis of a file, and return the exit status."""
    try:
        diagnosis = explain(_read(args.file), args.batch, label=args.label)
    except OSError as error:
        print(f"error: Cannot read {args.file}: {error.strerror}.", file=sys.stderr)
        return BAD_INPUT
    except UnreadableInput as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal has the bar's characters
    try:
        print(json.dumps(diagnosis.to_dict(), indent=2) if args.json else diagnosis, flush=True)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Keep Python's last flush quiet too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return NO_OOM_FOUND if diagnosis.kind == "none" else DIAGNOSED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m xla_magics")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "run",
        help="run a script on every core",
        usage="%(prog)s [FLAG ...] SCRIPT.py [ARGUMENT ...]",
        description="Run a script on every core. It takes the flags of %%tpu_step.",
        epilog="Exit status: 0 done, 1 failed, 2 bad input, 130 stopped; or the script's own.",
    )
    command = commands.add_parser(
        "explain",
        help="diagnose an out-of-memory error",
        description="Diagnose the out-of-memory error in a message or a log.",
        epilog="Exit status: 0 diagnosed, 1 no out-of-memory error found, 2 bad input.",
    )
    command.add_argument(
        "file", nargs="?", default="-", metavar="FILE", help="the log (default: standard input)"
    )
    command.add_argument("--json", action="store_true", help="print the diagnosis as JSON")
    command.add_argument("--batch", type=int, metavar="N", help="the per-core batch that failed")
    command.add_argument("--label", metavar="TEXT", help="a remark to show above the diagnosis")
    return parser


def _read(path: str) -> bytes:
    """Return the bytes of a file, or of standard input for `-`, up to just over the limit."""
    if path == "-":
        if sys.stdin.isatty():
            print("Paste the message, then press Ctrl-D.", file=sys.stderr)
        return sys.stdin.buffer.read(MAX_BYTES + 1)
    with open(path, "rb") as file:
        check_size(os.fstat(file.fileno()).st_size)
        return file.read(MAX_BYTES + 1)  # a pipe or a device has no size


if __name__ == "__main__":
    sys.exit(main())
