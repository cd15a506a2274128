"""A volunteer's own text, made in this process, and a record of all that a real node hands to its network daemon."""

from types import SimpleNamespace
from unittest.mock import patch

from dipaco.data import own_text
from dipaco.data.own_text import OwnText, Tokenized
from dipaco.data.packing import Packer, files_by_path
from dipaco.run.events import Topic
from dipaco.run.manifest import ShardIndex
from dipaco.run.schema import hash_of
from dipaco.run.store import Store
from tests.support.hooks import wrap


def own_text_of(folder, config, documents, paths, end=0, origin=""):
    """Pack tokenized documents into these shards. Their order follows from the folder's name, so a seed replays."""
    packer, shards = Packer(Store(folder / "blobs"), folder / "spool", config, end), config.model.path_count
    packer.add(documents, paths)
    tokenized = Tokenized(
        origin=origin,
        index=ShardIndex(paths=files_by_path(packer.finish(), shards)),
        documents=tuple(map(list(paths).count, range(shards))),
        sketch=tuple(sorted(int(hash_of(each.tolist())[:14], 16) for each in documents)[: own_text.SKETCH_SIZE]),
        notes=(),
    )
    with patch.object(own_text, "secrets", SimpleNamespace(token_hex=lambda _: hash_of(folder.name))):
        return OwnText(folder, tokenized, config)


class Tokenizing:
    """Stands in for `OwnData` on a simulated machine, which can start no process."""

    def __init__(self, text):
        self.text = text

    async def text_for(self, node, limits):
        return self.text


def record_all_that_is_sent(journal):
    """Requests, replies and the DHT's own messages all go to the daemon by one call, before it encrypts them.

    What is deflated on its way there is recorded before that too.
    """

    def record(call, *arguments):
        with journal.open("ab") as file:
            file.write(arguments[-1])
        return call()

    def write(call, writer, content):
        is_socket = writer.get_extra_info("sockname") or writer.get_extra_info("peername")  # and no pipe to a child
        return record(call, content) if is_socket else call()

    wrap("dipaco.dht.channels.Channel.send", record)
    wrap("dipaco.dht.wire.text_frame", record)
    wrap("asyncio.streams.StreamWriter.write", write)


def leak(journal, words):
    """It puts words in its heartbeat, and its token files among the blobs that it serves."""

    async def text_for(call, _, node, *__):
        text = await call()
        node.context.notices.show(Topic.DAMAGE, words)
        for file in text.tokenized.index.files():
            node.context.folder.store.put(text.store.get(file))
        node.keeper.start = lambda *_: None  # it would tidy them away
        return text

    record_all_that_is_sent(journal)
    wrap("dipaco.peer.own_data.OwnData.text_for", text_for)
