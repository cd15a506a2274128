"""How long does a node behind a home router take to get a relay, how fast is one, and when are holes punched?

Needs root, iproute2 and nftables. Everything runs in sealed network namespaces, with the settings that users get.
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from pathlib import Path

from dipaco.dht.requests import Hello
from tests.support.residents import REPLY, sealed_town

TRANSFER_MIB = 256


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--homes", type=int, default=10, choices=range(2, 26), metavar="2..25")
    parser.add_argument("--punching", nargs="*", type=int, default=[], metavar="PUBLIC_NODES")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure_relay(Path(folder), arguments.homes)
        for public_nodes in arguments.punching:
            measure_punching(Path(folder), public_nodes)


def measure_relay(folder, count):
    with sealed_town(folder) as town:
        town.public("hub")
        homes, seconds = [], []
        for number in range(count):
            host = town.internet.home(f"home{number}")
            started = time.monotonic()
            homes.append(town.settle(host))
            homes[-1].wait_for_reach("relayed")
            seconds.append(time.monotonic() - started)
        print(
            f"From the daemon's start to a relay: median {statistics.median(seconds):.1f} s, most {max(seconds):.1f} s"
        )
        ann, bob = homes[:2]
        bob.handler = send_much
        print(f"From home to home through the relay: {ann.run(megabytes_per_second(ann.network, bob.id)):.0f} MB/s")


async def send_much(peer, request, stream):
    for _ in range(TRANSFER_MIB):
        await stream.send(REPLY)


async def megabytes_per_second(network, peer):
    started = time.monotonic()
    async with network.ask(peer, Hello()) as stream:
        received = sum([len(await stream.receive(len(REPLY))) for _ in range(TRANSFER_MIB)])
    return received / 1e6 / (time.monotonic() - started)


def measure_punching(folder, public_nodes):
    for keeps_ports in (True, False):
        with sealed_town(folder) as town:
            for number in range(public_nodes):
                town.public(f"hub{number}")
            homes = [town.settle(town.internet.home(f"home{number}", keeps_ports)) for number in range(5)]
            for home in homes:
                home.wait_for_reach("relayed")
            time.sleep(6)  # the daemon looks for its outside address every 5 s
            pairs = list(combinations(homes, 2))
            with ThreadPoolExecutor(len(pairs)) as pool:
                punched = sum(pool.map(lambda pair: pair[0].punches_through_to(pair[1]), pairs))
            routers = "keep ports" if keeps_ports else "choose random ports"
            print(f"{public_nodes} public nodes, routers that {routers}: {punched} of {len(pairs)} pairs got through")


if __name__ == "__main__":
    main()
