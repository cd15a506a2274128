"""Help, completion, the environment, `config` and `doctor`."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from dipaco.cli.defaults import FROM_ENVIRONMENT, parse, variable_of
from dipaco.cli.parser import EXAMPLES, build_parser, commands_of
from dipaco.dht import wire
from dipaco.dht.addresses import by_peer
from dipaco.peer.resources import Costs, draft_of
from dipaco.run.folder import RunFolder
from dipaco.run.presets import PRESETS, load_config
from dipaco.workflows import doctor as swarm_checks
from tests.support import REPOSITORY
from tests.support.commands import BRIEF
from tests.support.processes import LOOPBACK, free_port
from tests.support.protocol_world import key

DOCS = REPOSITORY / "docs"
COMMANDS = commands_of(build_parser())


def test_help_imports_no_heavy_library():
    script = (
        "import sys, dipaco.cli.main as m\ntry: m.main(['join', '-h'])\nfinally: print(*sys.modules, file=sys.stderr)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "examples:" in result.stdout and not {"torch", "numpy", "pydantic", "rich"} & set(result.stderr.split())


@pytest.mark.parametrize(("given", "policy"), [({}, "PASSIVE"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "ACTIVE")])
def test_threads_wait_passively_unless_the_user_says_otherwise(given, policy):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"} | given
    script = "import os, sys, dipaco; print(os.environ['OMP_WAIT_POLICY'], 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == f"{policy} False\n"


def test_every_command_has_examples_that_parse():
    assert EXAMPLES.keys() == COMMANDS.keys()
    for command, lines in EXAMPLES.items():
        assert {build_parser().parse_args(shlex.split(line)).command for line in lines} == {command}


def test_the_reference_has_every_command_flag_and_variable():
    page = (DOCS / "reference/commands.md").read_text()
    flags = {flag for each in COMMANDS.values() for flag in each._option_string_actions if flag.startswith("--")}
    assert flags | {"--version", "--completion"} == set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", page))
    headings = " ".join(line for line in page.splitlines() if line.startswith("## "))
    assert set(re.findall(r"`([a-z]+)", headings)) == COMMANDS.keys()
    assert [flag for flag in FROM_ENVIRONMENT if f"`{variable_of(flag)}`" not in page] == []


@pytest.mark.parametrize(("typed", "offered"), [("da", "dashboard"), ("join --max-up", "--max-upload-mbit")])
def test_bash_completes(cli, typed, offered):
    words = ["dipaco-peer", *typed.split()]
    ask = f"COMP_WORDS=({' '.join(words)}); COMP_CWORD={len(words) - 1}; _shtab_dipaco_peer; echo ${{COMPREPLY[@]}}"
    script = f"{cli('--completion', 'bash').out}\n{ask}"
    assert subprocess.run(["bash"], input=script, capture_output=True, text=True).stdout.split() == [offered]


def test_the_environment_fills_in_what_is_not_typed(cli, monkeypatch):
    for name, value in {"INITIAL_PEERS": "a, b", "HOURS": "22-7 12-13", "NAME": "--Ada L.", "DEVICE": "cpu"}.items():
        monkeypatch.setenv(f"DIPACO_{name}", value)
    join = parse(["join", "--device=mps"])
    assert (join.initial_peers, len(join.hours), join.name, join.device) == (["a", "b"], 2, "--Ada L.", "mps")
    assert parse(["pull", "out"]).initial_peers == ["a", "b"]
    assert parse(["pull", "out", "--initial-peers", "c"]).initial_peers == ["c"]
    assert parse(["status", "run"]).initial_peers == parse(["amend", "run", "--offline"]).initial_peers == []
    monkeypatch.setenv("DIPACO_MAX_UPLOAD_MBIT", "0")
    assert "DIPACO_MAX_UPLOAD_MBIT gives argument --max-upload-mbit" in cli("join", code=2).err


def test_a_typed_list_has_spaces_or_commas_between(cli):
    for command in (["status"], ["join"], ["pull", "out"], ["amend", "run"], ["bootstrap"]):
        typed = parse([*command, "--initial-peers", "a,b", "c,", ",", "d e", "--initial-peers=f, g"])
        assert typed.initial_peers == list("abcdefg")
    join = parse(shlex.split("join --initial-peers a --host-maddrs b,c --announce-maddrs d,e --hours 22-7,12-13"))
    assert (join.host_maddrs, join.announce_maddrs, len(join.hours)) == (["b", "c"], ["d", "e"], 2)
    mirrors = ["https://a/x,y", "s3://bucket"]
    assert parse(["amend", "run", "--mirrors", ",".join(mirrors)]).mirrors == mirrors
    assert parse(["bootstrap", "--allow-mirror", "nas,b:80,s3://bucket"]).allow_mirror == ["nas", "b:80", "s3://bucket"]
    assert "at least one value" in cli("bootstrap", "--host-maddrs", ",", code=2).err


@pytest.mark.parametrize("preset", [each for each in PRESETS if each != "finetune"])  # which needs a model
def test_a_starter_file_is_its_preset_with_or_without_its_comment_signs(cli, tmp_path, preset):
    changes = ["seed=7", "training.inner_steps=9", "outer.sqrt_paths=true"]
    shown = cli("config", preset, "--write", file := tmp_path / "run.toml", *(f"--set={each}" for each in changes)).out
    assert load_config(str(file)) == (config := load_config(preset, changes))
    assert f"{config.model.path_parameters:,} in a path" in shown
    file.write_text(re.sub(r"^# (?!init_from|text_field)", "", file.read_text(), flags=re.MULTILINE))
    assert load_config(str(file)) == config


def test_the_costs_that_config_shows_are_those_of_the_run(make_run):
    run = RunFolder.open(make_run())
    real, drafted = Costs.of(run.policy), Costs.of(draft_of(run.manifest.config, run.manifest.topology))
    assert (drafted.memory_bytes, drafted.traffic.mbit) == (real.memory_bytes, real.traffic.mbit)
    assert drafted.disk_bytes == pytest.approx(real.disk_bytes, rel=0.1)


def levels(result):
    return {line.split()[1]: line.split()[0] for line in result.out.splitlines() if re.match("ok|warn|FAIL", line)}


def test_doctor_checks_a_machine_and_names_what_fails(cli, monkeypatch, tmp_path):
    found = levels(cli("doctor", "--host-maddrs", LOOPBACK))
    assert found.keys() == {"daemon", "device", "memory", "disk", "compiler", "clock"} and "FAIL" not in found.values()
    monkeypatch.setenv("CXX", "no-such-compiler")
    (tmp_path / "file").touch()
    broken = ["--device", "tpu", "--state-dir", tmp_path / "file" / "state"]
    result = cli(
        "doctor", "--host-maddrs", LOOPBACK, "--initial-peers", f"{free_port()}/p2p/{key(0).id}", *broken, code=1
    )
    assert levels(result).items() >= {"device": "FAIL", "disk": "FAIL", "peers": "FAIL", "compiler": "warn"}.items()
    assert "3 checks failed" in result.err


def test_doctor_checks_the_way_to_a_swarm(cli, make_run, swarm, monkeypatch):
    _, address = swarm.bootstrap(make_run(*BRIEF))
    doctor = ["doctor", "--host-maddrs", LOOPBACK, "--initial-peers", address]
    result = cli(*doctor)
    assert levels(result).items() >= dict.fromkeys(["peers", "version", "clock", "speed", "reachability"], "ok").items()
    quic = re.sub(r"/tcp/(\d+)", r"/udp/\1/quic-v1", address)
    assert by_peer([quic, address]) == by_peer([address])
    cli("status", "--initial-peers", f"{quic},{address}")
    assert "Mbit/s down" in result.out and "the run needs about" in result.out

    real = swarm_checks.clock_error
    monkeypatch.setattr(swarm_checks, "clock_error", lambda net, clock, peer: real(net, lambda: clock() + 99, peer))
    assert re.search(r"FAIL +clock .* 99 s ahead", cli(*doctor, code=1).out)
    monkeypatch.setattr(wire, "FORMAT_VERSION", 99)
    assert levels(cli(*doctor, code=1))["version"] == "FAIL"
