"""The dashboard and the volunteer's screen, on a terminal."""

from tests.support.processes import LOOPBACK, wait_until
from tests.support.slow_swarm import ENDLESS
from tests.support.terminals import Terminal

CTRL_C = "\x03"


def test_a_volunteer_and_a_watcher_see_the_work_count_and_leave_their_terminals_as_they_were(make_run, slow_swarm):
    _, address = slow_swarm.bootstrap(make_run(*ENDLESS))
    place = ["--state-dir", slow_swarm.folder / "own", "--host-maddrs", LOOPBACK, "--threads", 1]
    slowly = [slow_swarm.slowing("own", 0.1)]
    with Terminal("join", "--initial-peers", address, "--name", "[b]Ada", *place, hooks=slowly) as own:
        own.wait_for("training path", "Why ", "tokens a second on cpu", "Loss ", "rank 1 of 1", "  merged", "Mbit/s")
        assert own.everything.index(b"This run takes about") < own.everything.index(b"Volunteer ")
        with Terminal("dashboard", "--initial-peers", address) as watcher:
            watcher.wait_for("2 online", " s ago", "Training loss", "[1 Overview]")
            watcher.press("\x1b[C")
            watcher.wait_for("[2 Map]", "level1-expert1")
            watcher.press("5")
            watcher.wait_for("100.0%  [b]Ada")

            own.press("p")
            own.wait_for("this volunteer trained", "Now paused")
            watcher.press("6")
            watcher.wait_for("([b]Ada) left.")
            watcher.press("q")
            assert watcher.popen.wait() == 0
            wait_until(lambda: watcher.is_as_it_was, "the terminal to be restored")
        own.press("p")
        own.wait_for("Volunteer ", "training path")
        own.press(CTRL_C)
        assert own.popen.wait() == 130
        own.wait_for("Left the swarm")
        assert own.is_as_it_was and b"Traceback" not in own.everything
