"""`chat`: a conversation in the terminal. Replies go to stdout, and all else to stderr."""

import importlib
import sys
from argparse import Namespace
from contextlib import suppress

from dipaco.cli.generate import print_reply, sampling_of
from dipaco.cli.terminal import stderr
from dipaco.model.device import choose_device
from dipaco.workflows.chat import Chat
from dipaco.workflows.following import Follower
from dipaco.workflows.generate import BadPrompt
from dipaco.workflows.live_model import LiveModel

KEYS = "/new starts afresh, and /quit or Ctrl-D leaves. Ctrl-C stops a reply. A line that ends in \\ goes on."


def chat_command(arguments: Namespace) -> None:
    sampling = sampling_of(arguments)
    follower = Follower(arguments.dir, arguments.milestone, arguments.early_stop)
    model = LiveModel(follower, choose_device(arguments.device))
    chat = Chat(model, sampling, arguments.tokens, arguments.system, arguments.path, arguments.raw)
    if chat.continues_text:
        why = "With --raw, the model" if model.converses else "This is a base model: it"
        stderr.print(f"{why} continues your text, and doesn't answer it. An empty line asks for more.")
    if is_typed := sys.stdin.isatty():
        with suppress(ImportError):  # some builds of Python lack it
            importlib.import_module("readline")  # gives `input` line editing, and the up arrow
        stderr.print(KEYS)
    while (message := _next_message(is_typed)) is not None and message.strip() != "/quit":
        if message.strip() == "/new":
            chat.clear()
            stderr.print("The history is cleared.")
        elif message.strip() or (chat.continues_text and chat.history):
            _answer(chat, message, is_typed)


def _next_message(is_typed: bool) -> str | None:
    lines: list[str] = []
    while True:
        try:
            line = input(("... " if lines else "> ") if is_typed else "")
        except EOFError:
            stderr.print(end="\n" * is_typed)
            return "\n".join(lines) if lines else None
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            return "\n".join(lines)


def _answer(chat: Chat, message: str, is_typed: bool) -> None:
    """At a terminal, neither a refused message nor a stopped reply costs the conversation."""
    try:
        reply = chat.send(message)
        print_reply(message if chat.continues_text else "", reply, lambda: reply.paths)
        if reply.finish_reason == "length" and not chat.continues_text:
            stderr.print(f"The reply was cut off after {reply.tokens:,} tokens. For longer ones, raise --tokens.")
    except (BadPrompt, KeyboardInterrupt) as error:
        if not is_typed:
            raise
        stderr.print(str(error) or "Stopped. Ctrl-D leaves.")
