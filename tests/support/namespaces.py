"""A small internet in network namespaces: public hosts on one bridge, and homes behind masquerading routers.

The bridge lies in a namespace too, and no link or route leads out, so no packet can leave the test.
"""

import os
import re
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.processes import wait_until

# libp2p doesn't count the documentation ranges as public, and relays only on a public address.
PUBLIC_PREFIX, PUBLIC_NUMBERS = "192.0.0.", range(129, 159)

_ROUTER = """
table ip router {{
    chain out {{ type nat hook postrouting priority srcnat; oifname "wan" masquerade {ports}; }}
    chain opened {{ type nat hook prerouting priority dstnat; }}
    chain input {{ type filter hook input priority filter; iifname "wan" ct state new drop; }}
    chain forward {{ type filter hook forward priority filter; iifname "wan" ct state new ct status ! dnat drop; }}
}}
"""


@dataclass(frozen=True)
class Host:
    netns: str
    ip: str  # on its own interface
    public_ip: str  # as others see it
    port_name: str  # its link, or its router's, on the bridge
    router: str | None = None  # the router's namespace

    def command(self, *words):
        return _inside(self.netns, *words)


@dataclass(frozen=True)
class Line:
    """A host's shaped link to the bridge."""

    modem: str  # the interface by which its packets leave, cut to the size of real ones
    pid: int  # of a process in that interface's namespace

    def sent_bytes(self):
        """Whole Ethernet frames, acknowledgements and retransmissions included."""
        rows = (row.partition(":") for row in Path(f"/proc/{self.pid}/net/dev").read_text().splitlines())
        return next(int(counts.split()[8]) for name, _, counts in rows if name.strip() == self.modem)


class Internet:
    def __init__(self):
        self._wires = []
        self._sockets = tempfile.TemporaryDirectory()
        self._prefix = f"dipaco-{os.getpid()}-{secrets.token_hex(2)}"
        self._made = []
        self._numbers = iter(PUBLIC_NUMBERS)

    def open(self):
        self._core = self._namespace("core")
        _ip(self._core, "link add bridge0 type bridge", "link set bridge0 up")

    def public(self, name):
        netns = self._namespace(name)
        public_ip, port_name = self._plug_in(netns)
        return Host(netns, public_ip, public_ip, port_name)

    def home(self, name, keeps_ports=True):
        """A host that can only dial out. A router that keeps no ports defeats hole punching."""
        router = self._namespace(f"{name}-router")
        public_ip, port_name = self._plug_in(router)
        _ip(router, "link add lan type bridge", "address add 192.168.1.1/24 dev lan", "link set lan up")
        _run(_inside(router, "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward"))
        _nft(router, _ROUTER.format(ports="" if keeps_ports else "fully-random"))
        return self._house(name, router, public_ip, port_name)

    def housemate(self, name, host):
        """Another host behind the same router."""
        return self._house(name, host.router, host.public_ip, host.port_name)

    def shape(self, host, upload_mbit, delay_ms):
        """Delays each way, so a round trip between two such hosts takes four times as long.

        Not every kernel has netem, so packets pass through wirefilter, between two tap devices.
        """
        if missing := [tool for tool in ("tc", "vde_switch", "wirefilter") if not shutil.which(tool)]:
            pytest.skip(f"no {' or '.join(missing)} command: install iproute2, vde-switch and vde-wirefilter")
        port = host.port_name
        modem, far_end, side, hub = f"{port}-modem", f"{port}-far", f"{port}-side", Path(self._sockets.name, port)
        _ip(
            self._core,
            f"link add {side} type bridge",
            *(f"tuntap add dev {tap} mode tap" for tap in (modem, far_end)),
            *(f"link set {each} master {side} up" for each in (port, modem)),
            f"link set {far_end} master bridge0 up",
            f"link set {side} up",
        )
        limit = f"tc qdisc add dev {modem} root tbf rate {upload_mbit}mbit burst 16k latency 100ms"
        _run(_inside(self._core, *limit.split()))
        self._start_wire("vde_switch", "--hub", "--tap", modem, "--sock", hub)
        wait_until((hub / "ctl").exists, "the switch to start")
        return Line(modem, self._start_wire("wirefilter", "-v", f"{hub}:tap://{far_end}", "-d", delay_ms))

    def forward_port(self, host, port):
        _nft(host.router, f'add rule ip router opened iifname "wan" tcp dport {port} dnat to {host.ip}')

    def close_ports(self, host):
        _nft(host.router, "flush chain ip router opened")

    def count_private_dials(self, host):
        """Returns a function that tells how many packets it has sent to open a connection to a private address."""
        rule = "ip daddr { 127.0.0.0/8, 192.168.0.0/16 } tcp flags == syn counter"
        _nft(host.netns, f"table ip dials {{ chain out {{ type filter hook output priority 0; {rule}; }}; }}")
        listing = host.command("nft", "list", "table", "ip", "dials")
        return lambda: int(re.search(r"packets (\d+)", subprocess.check_output(listing, text=True))[1])

    def partition(self, *sides):
        """Each side is a list of hosts. Packets between sides vanish; a host on no side still reaches all."""
        names = ["{ " + ", ".join(f'"{host.port_name}"' for host in side) + " }" for side in sides]
        rules = "".join(f"iifname {one} oifname {other} drop; " for one in names for other in names if one != other)
        self.heal()
        _nft(self._core, f"table bridge split {{ chain forward {{ type filter hook forward priority 0; {rules} }}; }}")

    def heal(self):
        _nft(self._core, "flush ruleset")

    def close(self):
        """Also kills what still runs inside, which would keep a namespace alive."""
        for netns in self._made:
            for pid in subprocess.run(["ip", "netns", "pids", netns], capture_output=True, text=True).stdout.split():
                if int(pid) != os.getpid():
                    with suppress(ProcessLookupError):
                        os.kill(int(pid), signal.SIGKILL)
            subprocess.run(["ip", "netns", "delete", netns], capture_output=True)
        for wire in self._wires:
            wire.communicate()
        self._sockets.cleanup()

    def _start_wire(self, *words):
        """It ends when its input does, so also if we are killed."""
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._wires.append(subprocess.Popen(_inside(self._core, *words), stdin=subprocess.PIPE, **quiet))
        return self._wires[-1].pid

    def _namespace(self, name):
        netns = f"{self._prefix}-{name}"
        _run(["ip", "netns", "add", netns])
        self._made.append(netns)
        _ip(netns, "link set lo up")
        return netns

    def _plug_in(self, netns):
        number = next(self._numbers)
        public_ip, port_name = f"{PUBLIC_PREFIX}{number}", f"port{number}"
        _ip(
            self._core,
            f"link add {port_name} type veth peer name wan netns {netns}",
            f"link set {port_name} master bridge0 up",
        )
        _ip(netns, f"address add {public_ip}/27 dev wan", "link set wan up")
        return public_ip, port_name

    def _house(self, name, router, public_ip, port_name):
        netns = self._namespace(name)
        number = len(self._made)  # no two hosts share a private address
        ip = f"192.168.1.{number}"
        _ip(
            router,
            f"link add lan{number} type veth peer name eth0 netns {netns}",
            f"link set lan{number} master lan up",
        )
        _ip(netns, f"address add {ip}/24 dev eth0", "link set eth0 up", "route add default via 192.168.1.1")
        return Host(netns, ip, public_ip, port_name, router)


@contextmanager
def sealed_internet():
    if os.geteuid() != 0:
        pytest.skip("only root can make network namespaces")
    if missing := [tool for tool in ("ip", "nft") if not shutil.which(tool)]:
        pytest.skip(f"no {' or '.join(missing)} command: install iproute2 and nftables")
    internet = Internet()
    try:
        try:
            internet.open()
        except OSError as error:
            pytest.skip(f"this system gives no network namespaces: {error}")
        yield internet
    finally:
        internet.close()


def _inside(netns, *words):
    return ["ip", "netns", "exec", netns, *map(str, words)]


def _ip(netns, *lines):
    _run(["ip", "-netns", netns, "-batch", "-"], "\n".join(lines))


def _nft(netns, rules):
    _run(_inside(netns, "nft", "-f", "-"), rules)


def _run(command, text=""):
    result = subprocess.run(command, input=text + "\n", capture_output=True, text=True)
    if result.returncode:
        raise OSError(f"{' '.join(command)} failed: {result.stderr.strip()}")
