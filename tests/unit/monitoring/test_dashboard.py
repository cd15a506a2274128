import csv
import json
import math
from itertools import product

import pytest
from rich.cells import cell_len

from dipaco.averaging.log import Log
from dipaco.averaging.rules import Rules
from dipaco.cli.screens.canvas import Canvas
from dipaco.cli.screens.views import VIEWS, Viewer
from dipaco.monitoring.alarms import Alarm, AlarmKind, single_copies, swarm_alarms
from dipaco.monitoring.history import CurvePoint, History, PathRound
from dipaco.monitoring.status import ModuleStatus, PathStatus, PeerStatus, build_status
from dipaco.peer.notices import Notices
from dipaco.peer.peer_table import PeerTable
from dipaco.run.events import Topic
from dipaco.run.folder import RunFolder
from dipaco.run.heartbeat import Heartbeat, Holding
from dipaco.run.phase import Phase
from dipaco.run.policy import Policy
from dipaco.run.signed import sign
from dipaco.storage.progress import Credit
from tests.support.protocol_world import MODULE, ROUND_SECONDS, key, small_run

RUN = small_run()
LOGS = {module: Log(Rules.of(Phase(Policy(RUN)), module)) for module in RUN.body.topology.modules()}


def peer_table_with(beats, now=0):
    usual = {"run": RUN.id, "expires_ms": 1000 * (now + 20), "role": "volunteer", "files": "f"}
    peer_table = PeerTable(Phase(Policy(RUN)))
    peer_table.update(now, [sign(key(number), Heartbeat(**usual | beat)) for number, beat in enumerate(beats)])
    return peer_table


def status_with(beats, now=0):
    return build_status(LOGS, peer_table_with(beats, now), now)


def screen(status, view="Overview", width=80, height=24, viewer=None, ascii_only=False):
    if viewer is None:
        (viewer := Viewer(view=view)).events.follow(status)
    return "\n".join(line.plain for line in viewer.screen(status, 7, Canvas(width, ascii_only), height))


def swarm_of(experts, peers):
    """A status of any size, without the signatures."""
    names, ids = [",".join(map(str, each)) for each in product(*map(range, experts))], [f"{n:08}" for n in range(peers)]
    beat = {"role": "volunteer", "online": True, "reach": "relayed", "device": "NVIDIA GeForce RTX 3060"}
    path = {"modules": [], "held_out_perplexity": 45.6, "losses": [5.0, 4.5, 4.25]}
    module = {"round": 12, "digest": "ab" * 32, "trainers": 2, "holders": ids[:3], "holder_digests": {}}
    facts = {
        "tokens_per_path": 3 * 10**9,
        "loss": 4.25,
        "held_out_perplexity": 45.6,
        "tokens_per_second": 250_000,
        "seconds_left": 7500,
        "alarms": [],
        "curve": [CurvePoint(tokens=n * 10**7, loss=4 + 1 / n, held_out_perplexity=45 + 90 / n) for n in range(1, 60)],
        "paths": [
            PathStatus(name=name, tokens_merged=10**9, target_tokens=3 * 10**9, trainers=ids[n :: len(names)], **path)
            for n, name in enumerate(names)
        ],
        "modules": [
            ModuleStatus(name=f"level{level}-expert{expert}", slot=level, **module)
            for level, count in enumerate(experts)
            for expert in range(count)
        ],
        "peers": [
            PeerStatus(id=peer, path=names[n % len(names)], tokens_merged=10**9 - n, name="李雷" * 20, **beat)
            for n, peer in enumerate(ids)
        ],
        "credit": [Credit(owner=peer, name="李雷" * 20, tokens=10**9, keys={peer: 10**9}) for peer in ids],
    }
    return status_with([]).model_copy(update=facts)


@pytest.mark.parametrize(("experts", "peers"), [((2, 2), 3), ((16, 16), 1000), ((256,), 3), ((2, 3, 2), 20), ((1,), 0)])
@pytest.mark.parametrize(("width", "height"), [(80, 24), (200, 60), (40, 10), (20, 3)])
def test_every_view_fills_its_screen_and_no_more(experts, peers, width, height):
    status = swarm_of(experts, peers).model_copy(update={"alarms": ["Something is wrong. " * 8] * (peers == 20) * 5})
    for view, ascii_only in product(VIEWS, (False, True)):
        shown = screen(status, view, width, height, ascii_only=ascii_only)
        assert len(lines := shown.split("\n")) == height and max(map(cell_len, lines)) <= width
        assert "read 7 s ago" in lines[0] and (shown.isascii() or not ascii_only)
        assert lines[1].startswith("ALARM") == bool(status.alarms)


def test_a_table_shows_markup_as_text_and_drops_optional_columns_for_room():
    titles, rows = [">N", "Key?", "Name"], [["1,000", "abcdef", "[red]a[/red] :smile:"], ["7", "", "李雷"]]
    wide, narrow = ([line.plain for line in Canvas(width).table(titles, rows)] for width in (35, 24))
    assert wide == ["    N  Key     Name", "1,000  abcdef  [red]a[/red] :smile:", "    7          李雷"]
    assert narrow == ["    N  Name", "1,000  [red]a[/red] :sm…", "    7  李雷"]


@pytest.mark.parametrize("ascii_only", [False, True])
def test_a_falling_curve_runs_from_the_top_left_to_the_bottom_right(ascii_only):
    _, *rows, _ = (line.plain for line in Canvas(25, ascii_only).chart("Loss", [(0, 9.0), (500, 1.0)], 6, ""))
    assert (rows[0][:4], rows[-1][:4]) == ("9.00", "1.00") and all(row.isascii() == ascii_only for row in rows)
    drawn = [[at for at, mark in enumerate(row[5:]) if mark != " "] for row in rows]
    assert drawn[0][0] == 0 and drawn[-1][-1] == 19 and all(drawn) and drawn == sorted(drawn)


def test_keys_reach_every_view_and_every_row():
    status, viewer = swarm_of((16, 16), 1000), Viewer()

    def after(*keys):
        for each in keys:
            viewer.press(each)
        return screen(status, viewer=viewer)

    assert "2 h 5 min left" in after() and "Held-out perplexity 45.6" in after()
    assert "[2 Map]" in after("right") and "level1-expert15" in after("end")
    assert "00000000" in after("4") and "00000999" not in after() and "RTX 3060" in after() and "relayed" in after()
    assert "00000000" not in after("down") and "00000999" in after("end") and "00000999" not in after("up")
    assert "00000000" in after("home") and "[6 Events]" in after("1", "left")


def test_events_tell_what_changed():
    before, after = swarm_of((2, 2), 3), swarm_of((2, 2), 4)
    moved = after.peers[1].model_copy(update={"path": "1,1", "notices": ("The disk is full.",)})
    after = after.model_copy(update={"peers": [moved, *after.peers[2:]], "alarms": ["Fire."], "milestones": 1})
    viewer = Viewer()
    for status in (before, after, after):
        viewer.events.follow(status)
    told = "\n".join(viewer.events.newest_first)
    for words in ("left.", "joined, on path 1,1", "moved to path 1,1", "Alarm: Fire.", "milestone 1", "disk is full"):
        assert told.count(words) == 1


def test_the_speed_is_that_of_recent_commits_and_a_stalled_run_has_none():
    history = History()
    history.path_rounds = [PathRound(1000 * second, MODULE, second, 0, 500, 3.0, None) for second in range(0, 100, 10)]
    assert history.tokens_per_second(now=95, round_seconds=10) == 50
    assert history.tokens_per_second(now=200, round_seconds=10) is None


def test_the_report_the_json_and_the_saved_history_agree(cli, trained_run, tmp_path):
    files = ["--csv", tmp_path / "loss.csv", "--plot", tmp_path / "loss.svg"]
    status, shown = json.loads(cli("status", trained_run, "--json", *files).out), cli("status", trained_run).out
    with (tmp_path / "loss.csv").open() as file:
        rows = list(csv.DictReader(file))
    for path in status["paths"]:
        own = [row for row in rows if row["path"] == path["name"]]
        assert [float(row["loss"]) for row in own] == path["losses"] and len(own) == 10
        assert sum(int(row["tokens"]) for row in own) == path["tokens_merged"]
        line = next(line for line in shown.splitlines() if line.startswith(path["name"]))
        assert f"{path['tokens_merged']:,}" in line and f"{path['losses'][-1]:.3f}" in line
    assert int(rows[-1]["tokens_so_far"]) == status["curve"][-1]["tokens"] == 4 * status["tokens_per_path"]
    assert math.isclose(status["curve"][-1]["loss"], status["loss"])
    assert "Training loss" in (tmp_path / "loss.svg").read_text()


def test_a_large_swarm_fits_a_small_screen():
    shown = screen(status_with([{"path": 1, "activity": "training " * 20}] * 200))
    assert len(shown.splitlines()) <= 24
    assert "200 online" in shown and " more" in shown


def test_a_peers_words_stay_text_and_its_nonsense_breaks_nothing():
    shown = screen(status_with([{"activity": "[red]a\x1b[2J\nb", "path": 10**6}]), "Peers")
    assert "[red]a?[2J?b" in shown and "\x1b" not in shown


def test_single_copies_count_live_nodes_only():
    beats = [{"files": "f"}, {"files": "3"}, {"files": "f", "stage": "gone"}, {"files": "f", "expires_ms": 1}]
    assert status_with(beats, now=1).single_copy == 2


def test_a_module_with_trainers_and_no_commits_raises_an_alarm():
    holdings = {
        module: Holding(head=log.head, contributing=module == MODULE, tokens_by_path={}) for module, log in LOGS.items()
    }
    assert status_with([{"holdings": holdings}], now=2 * ROUND_SECONDS).alarms == []
    (alarm,) = status_with([{"holdings": holdings}], now=4 * ROUND_SECONDS).alarms
    assert f"No commit for three rounds in {MODULE}," in alarm
    assert "No live node holds" in status_with([{}]).alarms[0]


def test_alarms_carry_their_kind_and_what_they_are_about():
    head = LOGS[MODULE].head.model_copy(update={"commit": "ab" * 32})
    beat = {"holdings": {MODULE: Holding(head=head, contributing=True, tokens_by_path={})}, "file_count": 5}
    now = 4 * ROUND_SECONDS
    peer_table = peer_table_with([beat], now)
    assert set(swarm_alarms(LOGS, peer_table, now, mirrored=False)) == {
        Alarm(AlarmKind.STALLED, (MODULE,)),
        Alarm(AlarmKind.FORKED, (MODULE,)),
        Alarm(AlarmKind.UNHELD, tuple(module for module in LOGS if module != MODULE)),
        Alarm(AlarmKind.FILES_LOST, files=0b10000),
    }
    assert single_copies(LOGS[MODULE].rules.phase.manifest, peer_table, mirrored=False) == [
        Alarm(AlarmKind.SINGLE_COPY, (MODULE,), 0b1111, key(0).id)
    ]
    assert swarm_alarms(LOGS, peer_table_with([]), now, mirrored=False) == [Alarm(AlarmKind.NOBODY_ANSWERS)]


def test_data_that_no_live_node_has_raises_an_alarm():
    base = len(RUN.body.common_files())
    beat = {"files": f"{(1 << base) - 1:x}", "file_count": base + 3}
    assert "No live node has 3 of the data files" in status_with([beat]).alarms[-1]


def test_notices_about_many_modules_dont_crowd_out_the_one_that_explains_them(tmp_path):
    notices = Notices(RunFolder(tmp_path, RUN), lambda: 0)
    notices.show(Topic.ISOLATED, "We were isolated.")
    for module in LOGS:
        for topic in (Topic.WORK_DROPPED, Topic.FORK):
            notices.show(topic, f"About {module}.", module)
    assert len(notices.current()) < 1 + 2 * len(LOGS) and "We were isolated." in notices.current()


def test_notices_lost_tokens_and_single_copies_are_on_the_screen():
    shown = screen(status_with([{"notices": ("The disk is\x1b full.",), "tokens_lost": 1234}]))
    assert "The disk is? full." in shown and "Only " in shown and "1,234" in shown
