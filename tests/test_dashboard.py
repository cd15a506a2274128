import io

from rich.console import Console

from dipaco.averaging.log import Log
from dipaco.averaging.rules import Rules
from dipaco.cli.dashboard import render
from dipaco.peer.notices import Notices
from dipaco.peer.roster import Roster
from dipaco.peer.status import build_status
from dipaco.run.charter import Charter
from dipaco.run.folder import RunFolder
from dipaco.run.heartbeat import Heartbeat, Holding
from dipaco.run.phase import Phase
from dipaco.run.signed import sign
from tests.protocol_world import MODULE, ROUND_SECONDS, key, small_run

RUN = small_run()
LOGS = {module: Log(Rules.of(Phase(Charter(RUN)), module)) for module in RUN.body.topology.modules()}


def status_with(beats, now=0):
    usual = {"run": RUN.id, "expires_ms": 1000 * (now + 20), "role": "volunteer", "files": "f"}
    roster = Roster(Phase(Charter(RUN)))
    roster.update(now, [sign(key(number), Heartbeat(**usual | beat)) for number, beat in enumerate(beats)])
    return build_status(LOGS, roster, now)


def screen(status):
    console = Console(file=io.StringIO(), width=80)
    console.print(render(status, height=24))
    return console.file.getvalue()


def test_a_large_swarm_fits_a_small_screen():
    shown = screen(status_with([{"path": 1, "activity": "training " * 20}] * 200))
    assert len(shown.splitlines()) <= 24
    assert "200 online" in shown and " more" in shown and MODULE in shown


def test_a_peers_words_stay_text_and_its_nonsense_breaks_nothing():
    shown = screen(status_with([{"activity": "[red]a\x1b[2J\nb", "path": 10**6}]))
    assert "[red]a?[2J?b" in shown and "\x1b" not in shown


def test_single_copies_count_live_nodes_only():
    beats = [{"files": "f"}, {"files": "3"}, {"files": "f", "stage": "gone"}, {"files": "f", "expires_ms": 1}]
    assert status_with(beats, now=1).single_copy == 2


def test_a_module_with_trainers_and_no_commits_raises_an_alarm():
    holdings = {
        module: Holding(head=log.head, feeding=module == MODULE, tokens_by_path={}) for module, log in LOGS.items()
    }
    assert status_with([{"holdings": holdings}], now=2 * ROUND_SECONDS).alarms == []
    (alarm,) = status_with([{"holdings": holdings}], now=4 * ROUND_SECONDS).alarms
    assert f"No commit for three rounds in {MODULE}," in alarm
    assert "No live node holds" in status_with([{}]).alarms[0]


def test_data_that_no_live_node_has_raises_an_alarm():
    base = len(RUN.body.base_files())
    beat = {"files": f"{(1 << base) - 1:x}", "file_count": base + 3}
    assert "No live node has 3 of the data files" in status_with([beat]).alarms[-1]


def test_notices_about_many_modules_dont_crowd_out_the_one_that_explains_them(tmp_path):
    notices = Notices(RunFolder(tmp_path, RUN), lambda: 0)
    notices.show("isolation", "We were isolated.")
    for module in LOGS:
        for topic in ("drop", "switch"):
            notices.show(f"{topic} {module}", f"About {module}.")
    assert len(notices.current()) < 1 + 2 * len(LOGS) and "We were isolated." in notices.current()


def test_notices_lost_tokens_and_single_copies_are_on_the_screen():
    shown = screen(status_with([{"notices": ("The disk is\x1b full.",), "tokens_lost": 1234}]))
    assert "The disk is? full." in shown and "Only " in shown and "1,234" in shown
