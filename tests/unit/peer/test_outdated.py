"""What modules have stopped using goes as soon as the disk is short, and nothing else does."""

from dipaco.peer.outdated import OutdatedBlobs
from dipaco.run.store import Store


def test_only_outdated_blobs_go_and_only_beyond_the_spare_disk(tmp_path):
    store = Store(tmp_path)
    seed, first, second, current, unnamed = blobs = [store.put(bytes([number]) * 100) for number in range(5)]
    outdated = OutdatedBlobs(store, spare_bytes=250)

    def left_after(*used):
        outdated.trim(used, lambda: [seed.id])
        return [blob for blob in blobs if store.has(blob)]

    assert left_after(seed, first) == left_after(second) == blobs
    assert left_after(current) == [seed, current, unnamed]


def test_a_blob_that_is_used_again_or_was_swept_takes_none_of_the_spare_disk(tmp_path):
    store = Store(tmp_path)
    revived, swept, last = (store.put(bytes([number]) * 100) for number in range(3))
    outdated = OutdatedBlobs(store, spare_bytes=150)
    outdated.trim([revived, swept], list)
    outdated.trim([swept, last], list)
    store.remove([swept.id])
    outdated.trim([revived], list)
    assert store.has(revived) and store.has(last)
