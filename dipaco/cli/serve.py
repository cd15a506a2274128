"""`serve`: answers OpenAI's API until it is stopped."""

import json
import shlex
from argparse import Namespace
from dataclasses import fields

from dipaco.model.device import choose_device
from dipaco.serving.pulling import Source
from dipaco.serving.server import Options, Server, serving


def serve_command(arguments: Namespace) -> None:
    options = Options(*(getattr(arguments, each.name) for each in fields(Options)))
    source = Source(*(getattr(arguments, each.name) for each in fields(Source)))
    device = choose_device(arguments.device)
    with serving(arguments.dir, device, options, source) as server:
        print(f"Serving the model {server.name} at {server.url}")
        if server.continues_text:
            print("It is a base model: it continues a text or a chat's messages, and doesn't answer them.")
        print(f"To try it:\n{_example(server, options.api_key is not None)}", flush=True)
        server.wait()


def _example(server: Server, has_key: bool) -> str:
    chat = "chat/completions", {"messages": [{"role": "user", "content": "Hello"}]}
    endpoint, prompt = ("completions", {"prompt": "Once upon a time"}) if server.continues_text else chat
    line = shlex.join(["curl", f"{server.url}/{endpoint}", "-d", json.dumps({"model": server.name, **prompt})])
    return line + ' -H "Authorization: Bearer $DIPACO_API_KEY"' * has_key
