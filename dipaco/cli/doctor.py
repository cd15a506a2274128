"""`doctor`: prints the findings on this machine and on its way to a swarm."""

import logging
from argparse import Namespace
from collections import Counter

from rich.text import Text

from dipaco.cli.node_options import check_addresses, credentials_of
from dipaco.cli.screens.canvas import Canvas
from dipaco.cli.screens.words import plural
from dipaco.cli.terminal import print_lines, run_until_stopped, stdout
from dipaco.dht.daemon import Listening
from dipaco.run.errors import DipacoError
from dipaco.workflows.doctor import Finding, check_machine, check_network

STYLES = {"ok": "green", "warn": "yellow", "FAIL": "bold red"}
MARGIN = 20


def doctor_command(arguments: Namespace) -> None:
    check_addresses(arguments)
    if not arguments.debug:  # the findings have all that a node would log
        logging.getLogger("dipaco").setLevel(logging.ERROR)
    credentials, levels = credentials_of(arguments), Counter[str]()

    def show(finding: Finding) -> None:
        levels[finding.level] += 1
        canvas = Canvas.of(stdout)
        column = Canvas(max(20, canvas.width - MARGIN), canvas.ascii_only)
        first, *rest = column.paragraph(finding.text) if stdout.is_terminal else [Text(finding.text)]
        label = Text.assemble((finding.level.ljust(6), STYLES[finding.level]), finding.topic.ljust(MARGIN - 6))
        print_lines([label + first, *(Text(" " * MARGIN) + line for line in rest)])

    listening = Listening(None, arguments.host_maddrs, arguments.announce_maddrs)
    policy = run_until_stopped(check_network(listening, arguments.initial_peers, credentials, show))
    for finding in check_machine(arguments.device, arguments.state_dir, policy):
        show(finding)
    if failed := levels["FAIL"]:
        raise DipacoError(f"{plural(failed, 'check')} failed. Each line that starts with FAIL gives its remedy.")
    print(f"\nThis machine can volunteer{' in that run' if policy else ''}.")
