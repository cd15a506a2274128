"""The command line. It uses argparse because flags such as --initial-peers take several values."""

import argparse
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

import platformdirs

from dipaco.cli import flags
from dipaco.cli.flags import Extended, Listed, at_least, hours, public_name, urls

EXAMPLES = {
    "demo": ["demo", "demo --data texts/ --out my-run"],
    "join": [
        "join --initial-peers ADDR",
        "join --initial-peers ADDR --name Ada --hours 22-7 --max-upload-mbit 10",
        "join --initial-peers ADDR --data my-texts/",
        "join",
    ],
    "pause": ["pause"],
    "resume": ["resume"],
    "doctor": ["doctor", "doctor --initial-peers ADDR"],
    "dashboard": ["dashboard --initial-peers ADDR", "dashboard --initial-peers ADDR --tensorboard curves"],
    "status": ["status --initial-peers ADDR --json", "status my-run --csv loss.csv --plot loss.png"],
    "config": ["config consumer --write my-run.toml", "config my-run.toml --gpu-gb 8 --volunteers 5"],
    "init": ["init my-run --config demo --data texts/", "init my-run --config my-run.toml --data c4 --no-prepare"],
    "prepare": ["prepare my-run", "prepare my-run --num-shards 8 --shard-id 0"],
    "bootstrap": ["bootstrap my-run", "bootstrap --initial-peers ADDR --metrics 9464"],
    "train": ["train my-run", "train my-run --device all"],
    "publish": [
        "publish my-run s3://BUCKET/my-run --expose-text",
        "publish open-run /srv/www/run --public-url https://HOST/run",
    ],
    "invite": ["invite my-run --days 7"],
    "revoke": ["revoke my-run KEY"],
    "amend": [
        "amend my-run --set training.tokens_per_path=2e9",
        "amend my-run --data more-texts/",
        "amend my-run --back-to 3",
        "amend my-run --replace-ticket",
    ],
    "grow": ["grow my-run --experts 4,4"],
    "reshard": ["reshard my-run"],
    "pull": ["pull result --initial-peers ADDR"],
    "eval": ["eval result", "eval result --baseline", "eval result --data other.jsonl --by source --json"],
    "generate": ["generate result 'Once upon a time' --tokens 100"],
    "chat": ["chat result", "chat result --system 'Answer briefly.' --temperature 0.7"],
    "serve": ["serve result", "serve live --initial-peers ADDR --port 8080"],
    "export": [
        "export result --out model",
        "export result --merged --format gguf --bits 8 --out for-ollama",
        "export result --push OWNER/NAME",
    ],
    "report": ["report result --out report.html", "report result --out report.html --prompt 'Once upon a time'"],
    "recover": ["recover result", "recover result --out other-result"],
    "verify": ["verify result"],
}
FIRST_STEPS = ("demo", "join", "init", "bootstrap")
EXIT_CODES = "exit codes: 0 done, 1 refused or failed, 2 malformed command, 130 stopped"
BOOTSTRAP_PORT = 41337
NewCommand = Callable[..., argparse.ArgumentParser]


def examples_for(command: str | None) -> str:
    lines = EXAMPLES[command] if command else [EXAMPLES[each][0] for each in FIRST_STEPS]
    text = "\n".join(["examples:", *(f"  dipaco-peer {line}" for line in lines)])
    return text if command else f"{text}\n\n{EXIT_CODES}"


class UsageError(Exception):
    """The command line is malformed."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


class _PrintCompletion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, _: object, shell: Any, flag: str | None = None) -> NoReturn:
        import shtab  # here, so that --help stays quick

        for action in (each for command in commands_of(parser).values() for each in command._actions):
            if action.type is Path or action.dest in ("data", "config"):
                action.complete = shtab.FILE  # type: ignore[attr-defined]
        print(shtab.complete(parser, shell))
        parser.exit()


def commands_of(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    return next(dict(each.choices) for each in parser._actions if isinstance(each, argparse._SubParsersAction))


def build_parser() -> argparse.ArgumentParser:
    style: dict[str, Any] = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
    summary = "Train one language model with strangers, with nobody in charge."
    parser = _Parser(prog="dipaco-peer", description=summary, epilog=examples_for(None), **style)
    parser.add_argument("--version", action="version", version=f"dipaco-peer {version('dipaco')}")
    help = "print a script with which that shell completes commands and flags"
    parser.add_argument("--completion", choices=["bash", "zsh"], action=_PrintCompletion, help=help)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, module: str, summary: str, stopped: str = "Stopped.") -> argparse.ArgumentParser:
        """Add a command. `main` runs it by importing `cli/MODULE.py` and calling its `NAME_command`."""
        sub = commands.add_parser(name, help=summary, description=summary, epilog=examples_for(name), **style)
        sub.set_defaults(handler=(module, f"{name}_command"), stopped=stopped)
        sub.add_argument("--debug", action="store_true", help="show more detail, and tracebacks")
        return sub

    for add_commands in (_volunteering, _watching, _organising, _changing, _using):
        add_commands(command)
    return parser


def _volunteering(command: NewCommand) -> None:
    demo = command("demo", "demo", "Run a whole swarm on this machine.")
    demo.add_argument("--out", type=Path, metavar="DIR", help="for the trained run (default: in your cache folder)")
    demo.add_argument("--config", default="demo", metavar="FILE-OR-PRESET", help="(default: demo)")
    flags.data(demo, "text to train on (default: this Python's own source and help)")
    flags.overrides(demo)
    flags.device(demo)

    join = command(
        "join",
        "join",
        "Volunteer this machine. With no --initial-peers, go back to the last run.",
        "Left the swarm. The same command joins it again.",
    )
    flags.peers(join)
    flags.invitation(join)
    flags.data(join, "train on your own files, which stay on this machine; the run must allow it")
    flags.overrides(join, "how to read --data, as in data.text_field=body")
    flags.node(join, "join", port=0, keep_gb=10)
    flags.devices(join)
    join.add_argument("--threads", type=at_least(1, int), metavar="N", help="CPU threads to train on")
    help = "disk for the run and for --keep-gb together (default: %(default)s)"
    join.add_argument("--max-disk-gb", type=at_least(0, float), default=50, metavar="GB", help=help)
    join.add_argument(
        "--name", type=public_name, default="", help="a public name, under which your nodes' credit adds up"
    )
    help = "the key that owns that name, unless you are invited; copy it to your other machines (default: %(default)s)"
    owner_key = platformdirs.user_config_path("dipaco") / "owner.key"
    join.add_argument("--owner-key", type=Path, default=owner_key, metavar="FILE", help=help)
    help = "memory to use on each CUDA card, with the driver's share (default: all of it)"
    join.add_argument("--max-gpu-gb", type=at_least(1, float), metavar="GB", help=help)
    help = "work only at these local times, as in 22-7 or 9:30-17:00, and free the GPU between"
    join.add_argument("--hours", type=hours, nargs="+", action=Extended, default=[], metavar="FROM-TO", help=help)

    flags.state_dir(command("pause", "pause", "Have this machine's volunteer send its work and free the GPU."), "join")
    flags.state_dir(command("resume", "pause", "Let a paused volunteer go on."), "join")

    doctor = command("doctor", "doctor", "Check this machine and, given --initial-peers, its way to a swarm.")
    flags.peers(doctor, required=False)
    flags.invitation(doctor)
    flags.state_dir(doctor, "join")
    flags.listening(doctor, port=0)
    flags.devices(doctor)


def _watching(command: NewCommand) -> None:
    dashboard = command("dashboard", "dashboard", "Watch a swarm.")
    flags.peers(dashboard)
    flags.reports(dashboard)

    status = command("status", "status", "Show where a run stands.")
    flags.folder(status, "a run's folder", nargs="?")
    flags.peers(status, required=False)
    flags.json(status)
    status.add_argument("--csv", type=Path, metavar="FILE", help="save the loss of every round")
    status.add_argument("--plot", type=Path, metavar="FILE", help="draw the loss curves, as .png, .svg or .pdf")
    flags.reports(status)


def _organising(command: NewCommand) -> None:
    config = command("config", "config", "Check settings, show what they cost, or write a starter file.")
    config.add_argument("config", metavar="FILE-OR-PRESET", help="tiny, demo, consumer, paper, or TOML")
    flags.overrides(config)
    flags.crowd(config)
    help = "how much text there is, where the run's length follows from it; a token is about 4 bytes"
    config.add_argument("--corpus-tokens", type=at_least(1, float), metavar="N", help=help)
    config.add_argument("--write", type=Path, metavar="FILE", help="write a commented file that starts from the preset")

    init = command("init", "init", "Make a run from text.", "Stopped. No run was made.")
    flags.folder(init, "a new or empty folder")
    init.add_argument("--config", required=True, metavar="FILE-OR-PRESET", help="tiny, demo, consumer, paper, or TOML")
    flags.data(
        init, "files, folders or patterns of text, JSON, tables, Parquet or Arrow; hf://OWNER/NAME; c4", required=True
    )
    flags.overrides(init)
    init.add_argument("--no-prepare", action="store_true", help="stop before the shards, which `prepare` then writes")
    flags.device(init)

    summary = "Write one slice of a run's shards, or all that are missing."
    prepare = command("prepare", "prepare", summary, "Stopped. The same command resumes.")
    flags.folder(prepare, "a folder from `init --no-prepare`")
    prepare.add_argument("--num-shards", type=at_least(1, int), metavar="N", help="how many slices there are")
    help = "this job's slice, from 0 (default: $SLURM_ARRAY_TASK_ID or $SLURM_PROCID)"
    prepare.add_argument("--shard-id", type=at_least(0, int), metavar="I", help=help)
    flags.data(prepare, "where the sources that `init` read are on this machine, if elsewhere")
    flags.overrides(prepare, "only data.skip_bad_records=true; `init` has fixed all others")
    flags.device(prepare)

    bootstrap = command("bootstrap", "bootstrap", "Serve a run, and print the line that volunteers join with.")
    flags.folder(bootstrap, "the run (default: the one at --initial-peers, or in the state folder)", nargs="?")
    flags.peers(bootstrap, required=False)
    flags.invitation(bootstrap)
    flags.node(bootstrap, "bootstrap", BOOTSTRAP_PORT, keep_gb=200)

    summary = "Train a run without a swarm, on this machine or under torchrun."
    train = command("train", "train", summary, "Stopped. The same command resumes.")
    flags.folder(train, "a run's folder, with its shards")
    help = "sum the gradients of shared modules at every step, in place of DiLoCo rounds; for a fast network"
    train.add_argument("--synchronous", action="store_true", help=help)
    flags.devices(train)

    summary = "Copy a run's files to a mirror, and name that mirror in the run."
    publish = command("publish", "publish", summary, "Stopped. The same command resumes.")
    flags.folder(publish, "the run's folder, with its shards")
    publish.add_argument("url", metavar="URL", help="a folder, s3://BUCKET/PREFIX, or any other target of fsspec")
    publish.add_argument("--public-url", metavar="URL", help="where peers read it, over HTTP(S) or S3, if not at URL")
    flags.expose_text(publish)


def _changing(command: NewCommand) -> None:
    invite = command("invite", "amend", "Print a line with which one volunteer joins an invited run.")
    flags.folder(invite, "the run's folder")
    invite.add_argument("--days", type=at_least(0, float), default=30, help="how long it lasts (default: 30)")
    flags.own_swarm(invite, may_be_offline=False)

    revoke = command("revoke", "amend", "Shut keys out of a run.")
    flags.folder(revoke, "the run's folder")
    revoke.add_argument("keys", nargs="+", metavar="KEY", help="a node's or a guest's id, or its last eight characters")
    flags.own_swarm(revoke)

    amend = command("amend", "amend", "Change a run that is under way.", "Stopped. The same command resumes.")
    flags.folder(amend, "the run's folder")
    flags.data(amend, "add this text to the run; it goes to every volunteer")
    amend.add_argument("--rotate-key", action="store_true", help="replace the organiser's key with a new one")
    help = "replace the run's list of mirrors; with no URL, empty it"
    amend.add_argument("--mirrors", nargs="*", type=urls, action=Listed, metavar="URL", help=help)
    flags.expose_text(amend)
    flags.new_ticket(amend)
    flags.overrides(amend, "change one setting that is safe to change, such as training.tokens_per_path")
    either = amend.add_mutually_exclusive_group()
    for flag, state, help in [
        ("--pause", "paused", "volunteers send their work, then wait"),
        ("--resume", "running", "undo --pause or --end"),
        ("--end", "ended", "the run is complete as it stands"),
    ]:
        either.add_argument(flag, dest="state", action="store_const", const=state, help=help)
    help = "undo all training after this milestone; 0 is the seed model"
    amend.add_argument("--back-to", type=at_least(0, int), metavar="MILESTONE", help=help)
    flags.own_swarm(amend)
    flags.device(amend)

    stopped = "Stopped. The run is as it was, and the same command resumes."
    grow = command("grow", "reshard", "Split a run's experts now.", stopped)
    reshard = command("reshard", "reshard", "Send each document to the path that suits it best.", stopped)
    grow.add_argument("--experts", metavar="4,4", help="in each level (default: the next split that is scheduled)")
    for sub in (grow, reshard):
        flags.folder(sub, "the folder that `init` made")
        flags.data(sub, "where the sources that `init` read are now, if elsewhere")
        flags.overrides(sub, "change a router.* setting with it, or one that `amend` can change")
        sub.add_argument("--no-prepare", action="store_true", help="stop before the shards, for `prepare` to write")
        flags.own_swarm(sub)
        flags.device(sub)


def _using(command: NewCommand) -> None:
    pull = command("pull", "pull", "Save a swarm's run as it stands.", "Stopped. The same command resumes.")
    flags.folder(pull, "a new folder, or an earlier pull of this run")
    flags.peers(pull)
    flags.invitation(pull)
    flags.mirrors(pull)
    pull.add_argument("--with-data", action="store_true", help="also fetch the training shards")
    either = pull.add_mutually_exclusive_group()
    either.add_argument("--milestone", type=at_least(0, int), metavar="N", help="save the run as it stood then")
    help = "also fetch every milestone that is kept"
    either.add_argument("--with-milestones", dest="milestone", action="store_const", const="all", help=help)

    evaluate = command("eval", "eval", "Measure a run's perplexity.")
    flags.folder(evaluate, "a run's folder")
    either = evaluate.add_mutually_exclusive_group()
    flags.data(either, "score these sources instead")
    either.add_argument("--split", choices=["validation", "test"], help="(default: validation)")
    flags.overrides(evaluate, "change how --data is read, as in data.max_documents=1000")
    help = "also report for each value of this field of the records in --data, such as source"
    evaluate.add_argument("--by", metavar="FIELD", help=help)
    help = "put the starting model beside the result, with error bars"
    evaluate.add_argument("--baseline", action="store_true", help=help)
    help = "choose the path again every W tokens, from the tokens before"
    evaluate.add_argument("--reroute", type=at_least(1, int), metavar="W", help=help)
    flags.json(evaluate)
    flags.device(evaluate)

    generate = command("generate", "generate", "Continue a prompt, or answer it if the run is of conversations.")
    flags.folder(generate, "a run's folder")
    generate.add_argument("prompt", metavar="PROMPT")
    flags.generating(generate)

    chat = command("chat", "chat", "Talk with a run's model. A base model continues your text.")
    flags.folder(chat, "a run's folder, or a node's state folder")
    chat.add_argument("--system", metavar="TEXT", help="a system turn, with which each conversation starts")
    flags.generating(chat)

    serve = command("serve", "serve", "Serve a run's model over OpenAI's API, also while it trains.")
    flags.folder(serve, "a run's folder, or a node's state folder; with --initial-peers, the folder to pull into")
    flags.serving(serve)

    export = command("export", "export", "Write the whole model, or one path, for other programs.")
    flags.folder(export, "a run's folder")
    export.add_argument("--path", metavar="0,1", help="write only the path with these experts, as an ordinary model")
    export.add_argument("--out", type=Path, metavar="OUT", help="a new or empty folder")
    export.add_argument("--push", metavar="OWNER/NAME", help="score it, and upload it to the Hugging Face hub")
    export.add_argument("--public", action="store_true", help="let anyone download it from there")
    export.add_argument("--merged", action="store_true", help="average the paths into one ordinary model, and score it")
    help = "peft is a run's adapters alone, and gguf is for llama.cpp and Ollama (default: %(default)s)"
    export.add_argument("--format", choices=("transformers", "peft", "gguf"), default="transformers", help=help)
    export.add_argument("--bits", type=int, choices=(16, 8, 4), help="of a GGUF file's weights (default: 16)")
    export.add_argument("--no-eval", action="store_true", help="skip the scores, which take long for a large model")
    flags.device(export)

    report = command("report", "html_report", "Write one HTML page on what a run has achieved, to share.")
    flags.folder(report, "a run's folder")
    report.add_argument("--out", type=Path, required=True, metavar="FILE", help="a new file, or an earlier report")
    help = "write a sample from this, in place of held-out text; may be repeated"
    report.add_argument("--prompt", action="append", default=[], metavar="TEXT", help=help)
    flags.device(report)

    for sub in (evaluate, generate, chat, serve, export, report):
        either = sub.add_mutually_exclusive_group()
        either.add_argument("--early-stop", action="store_true", help="use each path as it stood at its best milestone")
        help = "use the run as it stood then; 0 is the starting model"
        either.add_argument("--milestone", type=at_least(0, int), metavar="N", help=help)

    recover = command("recover", "recover", "List or save the histories that lost a fork, or were taken back.")
    flags.folder(recover, "a run's folder, or a node's state folder")
    recover.add_argument("history", nargs="?", metavar="NAME", help="which one, if there are several")
    recover.add_argument("--out", type=Path, metavar="OUT", help="save it in this new or empty folder")
    help = "a pull of the run, for the modules and files that a volunteer didn't have"
    recover.add_argument("--rest-from", type=Path, metavar="DIR", help=help)

    flags.folder(command("verify", "verify", "Check a run's signatures, chains, digests and files."), "a run's folder")
