"""`demo`: a whole swarm of real processes on loopback."""

import asyncio
import os
import shlex
import shutil
import sys
import tempfile
import textwrap
from argparse import Namespace
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from pathlib import Path

import platformdirs
import torch

from dipaco.cli.defaults import FROM_ENVIRONMENT, variable_of
from dipaco.cli.demo_process import Child, running
from dipaco.cli.demo_text import write_python_text
from dipaco.cli.init import make_run
from dipaco.cli.screens.dashboard import showing_dashboard
from dipaco.cli.terminal import run_until_stopped, showing_progress, stderr
from dipaco.data.sources import Sources
from dipaco.distributed.launch import own_command
from dipaco.model.device import choose_device, cores
from dipaco.monitoring.observer import observing
from dipaco.peer.credentials import Credentials
from dipaco.run.errors import safe_lines
from dipaco.run.events import silent
from dipaco.run.folder import RunFolder, require_room_for_run
from dipaco.run.keys import Key
from dipaco.run.model_config import ROUTING_TOKENS
from dipaco.run.presets import load_config
from dipaco.run.tickets import TICKET_FILE, save_ticket, saved_tickets
from dipaco.storage.state_dir import StateDir
from dipaco.workflows.evaluate import evaluate
from dipaco.workflows.figures import percent, percent_range
from dipaco.workflows.generate import continue_text
from dipaco.workflows.load_model import held_out, open_model
from dipaco.workflows.pull import pull

VOLUNTEERS = 4
TEXT_CHARACTERS = 8_000_000
REFRESH_SECONDS = 1.5
SAMPLE_TOKENS = 40


def demo_command(arguments: Namespace) -> None:
    config = load_config(arguments.config, arguments.set)
    device = choose_device(arguments.device)
    kept = platformdirs.user_cache_path("dipaco") / "demos"
    if arguments.out:
        require_room_for_run(arguments.out)
    else:
        kept.mkdir(parents=True, exist_ok=True)  # if that fails, then before the training
    earlier = [] if arguments.out else list(kept.iterdir())
    with tempfile.TemporaryDirectory(prefix="dipaco-demo-") as name:
        scratch = Path(name)
        if arguments.data:
            sources = Sources(arguments.data, config.data)
        else:
            write_python_text(scratch / "python.jsonl", TEXT_CHARACTERS)
            sources = Sources([str(scratch / "python.jsonl")], config.data)
        stderr.print(f"1. Making a run from {'your text' if arguments.data else 'the source and help of Python'}.")
        run = make_run(scratch / "run", config, sources, Key.generate(), str(device))
        stderr.print(f"\n2. Training it with a bootstrap node and {VOLUNTEERS} volunteers, each its own process.")
        out = arguments.out or kept / run.id[:12]
        pulled = run_until_stopped(_train(run, scratch, out, device))
        for ticket in saved_tickets(run.path / TICKET_FILE):  # nothing else outlasts the demo, and `bootstrap` needs it
            save_ticket(pulled.path / TICKET_FILE, ticket, private=False)
        stderr.print("\n3. Trying the model that was pulled from the swarm.")
        _show_result(pulled, device)
    for folder in earlier:
        shutil.rmtree(folder, ignore_errors=True)
    until = "" if arguments.out else ", until the next demo"
    print(f"\nThe run is kept in {out}{until}. Try it:\n\n    {shlex.join([*_program(), 'chat', str(out)])}")


def _program() -> list[str]:
    """Return how to start this program from the user's shell. After `make demo`, it isn't on the PATH."""
    if shutil.which("dipaco-peer"):
        return ["dipaco-peer"]
    return [sys.argv[0]] if Path(sys.argv[0]).name == "dipaco-peer" else [sys.executable, "-m", "dipaco"]


async def _train(run: RunFolder, scratch: Path, out: Path, device: torch.device) -> RunFolder:
    async with AsyncExitStack() as stack:
        founder = await stack.enter_async_context(_node("bootstrap node", scratch, "bootstrap", str(run.path)))
        addresses = await _addresses_of(founder, StateDir(scratch / founder.name, None), run)
        threads = max(1, min(2, cores() // VOLUNTEERS))
        join = ["join", "--initial-peers", *addresses, "--threads", str(threads), "--device", str(device)]
        volunteers = [
            await stack.enter_async_context(_node(f"volunteer {number + 1}", scratch, *join))
            for number in range(VOLUNTEERS)
        ]
        async with observing(addresses) as observer, showing_dashboard() as show:
            while True:
                finished = all(child.process.returncode == 0 for child in volunteers)
                show(await observer.refresh())
                if finished:
                    break
                for child in (founder, *volunteers):
                    if child.process.returncode or (child is founder and child.process.returncode == 0):
                        raise child.failure()
                await asyncio.sleep(REFRESH_SECONDS)
        return await pull(out, addresses, with_data=False, progress=silent, credentials=Credentials())


def _node(name: str, scratch: Path, *arguments: str) -> AbstractAsyncContextManager[Child]:
    """Run a node on loopback, with `scratch / name` as its state folder."""
    flags = ["--state-dir", str(scratch / name), "--host-maddrs", "/ip4/127.0.0.1/tcp/0", "--log-format", "json"]
    meant_for_others = set(map(variable_of, FROM_ENVIRONMENT))
    environment = {name: value for name, value in os.environ.items() if name not in meant_for_others}
    return running(name, own_command([*arguments, *flags]), environment, scratch / f"{name}.log")


async def _addresses_of(founder: Child, state: StateDir, run: RunFolder) -> list[str]:
    """Return the addresses that volunteers join with. The node notes them without the run's ticket."""
    assert founder.process.stdout
    if not await founder.process.stdout.readline():  # it prints once it has noted its addresses
        await founder.process.wait()
        raise founder.failure()
    addresses, tickets = state.join_addresses(run.id), saved_tickets(run.path / TICKET_FILE)
    return next((ticket.added_to(addresses) for ticket in tickets), addresses)


def _show_result(folder: RunFolder, device: torch.device) -> None:
    texts = held_out(folder, "validation")
    model = open_model(folder, device)
    with showing_progress() as progress:
        found = evaluate(model, texts, progress, baseline=True).baseline
    assert found
    print("\nHeld-out openings, and after >>> what the model wrote:")
    for document in model.tokenizer.encode(texts[:3]):
        prompt = model.tokenizer.decode(document[:ROUTING_TOKENS].tolist())
        continuation = continue_text(model, prompt, SAMPLE_TOKENS)
        text = "".join(continuation.pieces)
        print(f"\nPath {folder.topology.paths[continuation.paths[0]].name}:")
        print(textwrap.indent(safe_lines(f"{prompt}>>>{text}"), "    "))
    print(f"\nHeld-out perplexity: {found.before:.1f} before, {found.after:.1f} after.")
    interval = f" (95% interval: {percent_range(found.change_interval)})" if found.change_interval else ""
    print(f"That is a change of {percent(found.change)}{interval}, and lower is better.")
