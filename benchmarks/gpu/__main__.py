"""Everything that needs a GPU, in parts. It downloads nothing, and wants the card to itself.

Each part has a time limit and a log, and one that fails doesn't stop the rest. summary.md has all their tables.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support import REPOSITORY

STOP_SECONDS = 10  # for a part that is over its limit to show its nodes' logs
LAST_LINES = 20
VERDICT = re.compile(r"^== ((passed|failed|stopped at its limit) after \d+ s)\n\Z", re.MULTILINE)
CARD = "import torch; print(torch.cuda.get_device_name(), 'with torch', torch.__version__)"
# Compiling would take most of a rehearsal's time.
REHEARSAL = {"TORCHDYNAMO_DISABLE": "1", "DIPACO_COMPILE": "never", "CUDA_VISIBLE_DEVICES": ""}


class Part(NamedTuple):
    seconds: float
    commands: list[str]  # each for `python -m`


def parts_for(rehearsal):
    toy = " --rehearsal" * rehearsal
    files = (each for each in sorted(REPOSITORY.glob("tests/*/**/test_*.py")) if _has_cuda_tests(each))
    tests = " ".join(str(each.relative_to(REPOSITORY)) for each in files)
    tables = [
        "benchmarks.speed.adapter_memory --parts gpu --gigabytes 8 24",
        "benchmarks.speed.gpu_memory --compile never",
        "benchmarks.speed.inner_loop --device cuda --repeats 5",
        "benchmarks.speed.host_memory --device cuda",
    ]
    return {
        "tests": Part(300, [f"pytest -v --tb=short -m cuda --numprocesses {0 if rehearsal else 4} {tests}"]),
        "peak": Part(480, [f"benchmarks.gpu.peak{toy}"]),  # it leaves compiled kernels for the next two
        "limits": Part(360, [f"benchmarks.gpu.capped{toy}"]),
        "swarm": Part(540, [f"benchmarks.gpu.swarm{toy}"]),
        "adapters": Part(420, [f"benchmarks.gpu.capped --adapters{toy}"]),
    } | ({} if rehearsal else {"tables": Part(540, tables)})


def _has_cuda_tests(file):
    return re.search(r"\b(NEEDS_CUDA|DEVICES)\b", file.read_text())


def run(part, log, environment):
    """Run a part's commands, and end its log with a verdict."""
    began, verdict = time.monotonic(), "passed"
    with tempfile.TemporaryDirectory() as scratch, log.open("w", buffering=1) as out:
        places = {"TMPDIR": scratch, "XDG_CONFIG_HOME": scratch, "XDG_DATA_HOME": scratch, "DIPACO_BASE_CACHE": scratch}
        try:
            for command in part.commands:
                print(f"$ python -m {command}", file=out)
                if exit_code(command, out, environment | places, began + part.seconds - time.monotonic()):
                    verdict = "failed"
        except psutil.TimeoutExpired:
            verdict = "stopped at its limit"
        print(f"\n== {verdict} after {time.monotonic() - began:.0f} s", file=out)


def exit_code(command, out, environment, seconds):
    """Run a command. One that takes too long is interrupted, and then killed with all that it has started."""
    words = [sys.executable, "-m", *command.split()]
    process = psutil.Popen(words, stdout=out, stderr=out, cwd=REPOSITORY, env=environment, start_new_session=True)
    try:
        return process.wait(max(0, seconds))
    except BaseException:
        family = [process, *process.children(recursive=True)]  # nodes lead process groups of their own
        process.send_signal(signal.SIGINT)
        with suppress(psutil.TimeoutExpired):
            process.wait(STOP_SECONDS)
        for each in family:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        raise


def verdict_in(log):
    found = log.exists() and VERDICT.search(log.read_text(errors="replace"))
    return found[1] if found else "not run"


def summary_of(logs, machine):
    """Return each part's verdict and tables. The end of its log is added if it has none, or didn't pass."""
    sections = [f"# {machine}"]
    for name, log in logs.items():
        sections.append(f"## {name}: {(verdict := verdict_in(log))}")
        if verdict != "not run":
            text = log.read_text(errors="replace")
            sections += (tables := [each.strip() for each in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE)])
            if not tables or not verdict.startswith("passed"):
                sections.append("\n".join(["```", *text.splitlines()[-LAST_LINES:-2], "```"]))
    return "\n\n".join(sections) + "\n"


def run_all(parts, chosen, out, seconds, environment, machine):
    """Run the chosen parts, or else those that have no verdict yet. Return whether all that count have passed."""
    out.mkdir(parents=True, exist_ok=True)
    logs, end = {name: out / f"{name}.log" for name in parts}, time.monotonic() + seconds
    for name in chosen or [name for name in parts if verdict_in(logs[name]) == "not run"]:
        logs[name].unlink(missing_ok=True)
        if time.monotonic() + parts[name].seconds + STOP_SECONDS <= end:
            run(parts[name], logs[name], environment)
        print(f"{name}: {verdict_in(logs[name])}", flush=True)
        (out / "summary.md").write_text(summary_of(logs, machine))
    print(f"\n{summary_of(logs, machine)}")
    return all(verdict_in(logs[name]).startswith("passed") for name in chosen or parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts_for(False))} (default: those that haven't run)")
    parser.add_argument("--out", type=Path, help="for the logs and summary.md (default: gpu/card or gpu/rehearsal)")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no part that might end later")
    parser.add_argument("--limit", type=float, metavar="SECONDS", help="for each part, in place of its own")
    parser.add_argument("--rehearsal", action="store_true", help="on the CPU, at toy sizes")
    arguments = parser.parse_args()
    parts = parts_for(arguments.rehearsal)
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"there is no part {min(unknown)!r}. Choose from {', '.join(parts)}")
    parts = {name: part._replace(seconds=arguments.limit or part.seconds) for name, part in parts.items()}
    for number in (signal.SIGTERM, signal.SIGINT):  # a shell's background job ignores SIGINT, and so would the parts
        signal.signal(number, signal.default_int_handler)
    environment, machine = os.environ | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}, "A rehearsal on the CPU"
    if arguments.rehearsal:
        environment |= REHEARSAL
    elif not (machine := subprocess.run([sys.executable, "-c", CARD], capture_output=True, text=True).stdout.strip()):
        sys.exit("This Python has no torch that finds a CUDA device. To try the script without one, give --rehearsal.")
    out = arguments.out or REPOSITORY / "gpu" / ("rehearsal" if arguments.rehearsal else "card")
    sys.exit(not run_all(parts, arguments.parts, out, 60 * arguments.minutes, environment, machine))


if __name__ == "__main__":
    main()
