"""Writes a report's page. Strangers chose the names, words and samples in it, so every value is escaped."""

import base64
import hashlib
import re
import tempfile
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import jinja2
import torch

from dipaco.run.errors import DipacoError, safe_lines
from dipaco.run.events import Progress, silent
from dipaco.run.files import write_atomically
from dipaco.run.folder import RunFolder
from dipaco.run.keys import short
from dipaco.workflows.baseline import verdict
from dipaco.workflows.figures import brief, brief_range, percent, percent_range
from dipaco.workflows.load_model import open_model
from dipaco.workflows.model_card import hub_name
from dipaco.workflows.open_result import opened
from dipaco.workflows.report import charts
from dipaco.workflows.report.facts import Facts, gather
from dipaco.workflows.report.samples import TEMPERATURE, check_prompts

_MARK = b'<meta name="generator" content="dipaco-peer report">'
_HEAD_BYTES = 1000


def write_report(
    run: Path,
    out: Path,
    device: torch.device,
    prompts: Sequence[str] = (),
    progress: Progress = silent,
    milestone: int | None = None,
    early_stop: bool = False,
) -> Facts:
    """Write the page on a run's folder to `out`, and return what it says."""
    check_prompts(prompts)
    with opened(run, milestone, early_stop) as (folder, logs):
        _require_room(out)
        facts = gather(folder, logs, open_model(folder, device, early_stop=early_stop, logs=logs), prompts, progress)
    write_atomically(out, render(folder, facts, milestone, early_stop).encode())
    return facts


def _require_room(out: Path) -> None:
    """Raise unless a report can be written there. It replaces only an earlier report."""
    if out.exists() and not (out.is_file() and _is_replaceable(out)):
        raise DipacoError(f"{out} exists and is not a report. Give the name of a new file, such as report.html.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise DipacoError(f"{out} can't be written: {error.strerror}. Give a file in another folder.") from None


def _is_replaceable(path: Path) -> bool:
    with path.open("rb") as file:
        return not (head := file.read(_HEAD_BYTES)) or _MARK in head


def render(folder: RunFolder, facts: Facts, milestone: int | None = None, early_stop: bool = False) -> str:
    template, style = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.html", "page.css"))
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "brief": brief,
        "brief_range": brief_range,
        "figure": lambda value: f"{value:,.2f}" if value < 1000 else brief(value),
        "whole": "{:,}".format,
        "share": "{:.1%}".format,
        "percent": percent,
        "percent_range": percent_range,
        "verdict": verdict,
        "compact": lambda text: re.sub(r"\n\s*\n", "\n\n", text).strip("\n"),  # a weak model writes many blank lines
        "short": short,
    }
    base = hub_name(folder.config.model)
    page = environment.from_string(template).render(
        **vars(facts),
        config=folder.config,
        base=base[0] if base else None,
        milestone=milestone,
        early_stop=early_stop,
        temperature=TEMPERATURE,
        plot=charts,
        style=style,
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
    )
    return safe_lines(page)  # a character that turns the direction of text would reach beyond its own
