"""A disk in memory, with as much of `pathlib.Path` as nodes use.

Only `sync` makes anything last. A power cut tears what was written since, and may undo the latest changes to a folder.
"""

import errno
import io
import math
import os
from fnmatch import fnmatchcase
from functools import lru_cache
from zlib import crc32

from tests.support.simulator.loop import Crashed

SHARED_FROM_BYTES = 30_000


@lru_cache(maxsize=256)
def _one_copy(content):
    """A thousand disks hold the same large commits."""
    return content


class File:
    """It is also its own `stat`."""

    __slots__ = ("content", "synced")
    st_mtime_ns = 0

    def __init__(self, content=b""):
        self.content = content
        self.synced = False

    @property
    def st_size(self):
        return len(self.content)

    @property
    def st_blocks(self):
        return -(-len(self.content) // 512)

    @property
    def st_ino(self):
        """It changes with the content, as a real file's date would."""
        return crc32(self.content)


class Disk:
    def __init__(self, watcher=None):
        self.folders = {"": {}}  # a subfolder's entry is None
        self.capacity = math.inf
        self.watcher = watcher  # told of each file that gets or loses a name
        self._unsynced = {}  # for each folder, what its names were before each change

    def files(self):
        for folder, entries in self.folders.items():
            yield from ((f"{folder}/{name}", file) for name, file in entries.items() if file)

    def used_bytes(self):
        return sum(len(file.content) for _, file in self.files())

    def bind(self, folder, *changes):
        """Give names to files, or with None take them away, all in one step."""
        entries = self.folders[folder]
        self._unsynced.setdefault(folder, []).append([(name, entries.get(name)) for name, _ in changes])
        for name, file in changes:
            if file:
                entries[name] = file
            else:
                entries.pop(name, None)
            if self.watcher:
                self.watcher(folder, name, file)

    def sync_folder(self, folder):
        self._unsynced.pop(folder, None)

    def cut_power(self, random):
        for folder, steps in self._unsynced.items():
            entries = self.folders.get(folder, {})
            for step in reversed(steps[random.randint(0, len(steps)) :]):
                for name, file in step:
                    entries.pop(name, None)
                    entries.update({name: file} if file else {})
        self._unsynced = {}
        for _, file in self.files():
            if not file.synced:
                kept = file.content[: random.randint(0, len(file.content))]
                file.content, file.synced = kept.ljust(random.choice([0, len(file.content)]), b"\0"), True


class Mount:
    """One process's access to a disk. It can be set to die in the middle of its nth change."""

    def __init__(self, disk, on_crash=None):
        self.disk = disk
        self.alive = True
        self.changes_left = math.inf
        self.root = FakePath(self, "", "")
        self._on_crash = on_crash

    def before_change(self):
        self.changes_left -= 1
        if self.alive and self.changes_left < 0:
            self._on_crash()
        if not self.alive:
            raise Crashed


class FakePath:
    __slots__ = ("folder", "mount", "name")

    def __init__(self, mount, folder, name):
        self.mount = mount
        self.folder = folder
        self.name = name

    def __str__(self):
        return f"{self.folder}/{self.name}" if self.name else ""

    def __truediv__(self, name):
        return FakePath(self.mount, f"{self.folder}/{self.name}" if self.name else "", name)

    @property
    def parent(self):
        folder, _, name = self.folder.rpartition("/")
        return FakePath(self.mount, folder, name)

    @property
    def suffix(self):
        return "".join(self.name.rpartition(".")[1:]) if "." in self.name else ""

    def with_name(self, name):
        return FakePath(self.mount, self.folder, name)

    def is_file(self):
        entries = self.mount.disk.folders.get(self.folder)
        return bool(entries and entries.get(self.name))

    def is_dir(self):
        return str(self) in self.mount.disk.folders

    def is_symlink(self):
        return False

    def resolve(self):
        return self

    def exists(self):
        return self.is_file() or self.is_dir()

    def stat(self):
        return self.file()

    def read_text(self, errors):
        return self.read_bytes().decode(errors=errors)

    def read_bytes(self):
        return self.file().content

    def open(self, mode):
        return io.BytesIO(self.read_bytes()) if mode == "rb" else _Rewriting(self)

    def iterdir(self):
        folder = str(self)
        return [FakePath(self.mount, folder, name) for name in self.mount.disk.folders[folder]]

    def glob(self, pattern):
        first, _, rest = pattern.partition("/")
        children = self.iterdir() if self.is_dir() else []
        if first == "**":
            return [*self.glob(rest), *(found for child in children for found in child.glob(pattern))]
        matching = [child for child in children if fnmatchcase(child.name, first)]
        return [found for child in matching for found in child.glob(rest)] if rest else matching

    def rglob(self, pattern):
        return self.glob(f"**/{pattern}")

    def mkdir(self, parents, exist_ok):
        folders = self.mount.disk.folders
        if str(self) not in folders:
            self.parent.mkdir(parents, exist_ok)
            self.mount.before_change()
            folders[str(self)], folders[self.folder][self.name] = {}, None

    def touch(self, mode=None):
        if not self.is_file():
            self._create(File())

    def write_bytes(self, content):
        content = bytes(content)
        self.touch()
        self.mount.before_change()
        disk, file = self.mount.disk, self.file()
        room = disk.capacity - disk.used_bytes() + len(file.content) if disk.capacity < math.inf else math.inf
        if len(content) > SHARED_FROM_BYTES:
            content = _one_copy(content)
        file.content, file.synced = content if len(content) <= room else content[: max(0, room)], False
        if len(content) > room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self))

    def hardlink_to(self, target):
        self._create(target.file())

    def unlink(self, missing_ok=False):
        if not missing_ok or self.is_file():
            self.file()
            self.mount.before_change()
            self.mount.disk.bind(self.folder, (self.name, None))

    def replace(self, target):
        assert target.folder == self.folder
        self.mount.before_change()
        self.mount.disk.bind(self.folder, (target.name, self.file()), (self.name, None))

    def rename(self, target):
        """Of a folder."""
        self.mount.before_change()
        folders, old = self.mount.disk.folders, str(self)
        for name in [name for name in folders if name == old or name.startswith(f"{old}/")]:
            folders[str(target) + name.removeprefix(old)] = folders.pop(name)
        folders[target.folder][target.name] = folders[self.folder].pop(self.name)

    def rmdir(self):
        assert not self.iterdir()
        self.remove_tree(ignore_errors=False)

    def remove_tree(self, ignore_errors):
        if self.is_dir():
            for child in self.iterdir():
                child.remove_tree(ignore_errors) if child.is_dir() else child.unlink()
            del self.mount.disk.folders[str(self)], self.mount.disk.folders[self.folder][self.name]

    def sync(self):
        self.mount.before_change()
        if self.is_file():
            self.file().synced = True
        else:
            self.mount.disk.sync_folder(str(self))

    def file(self):
        entries = self.mount.disk.folders.get(self.folder)
        if entries and (file := entries.get(self.name)):
            return file
        raise FileNotFoundError(errno.ENOENT, "No such file", str(self))

    def _create(self, file):
        self.mount.before_change()
        self.mount.disk.bind(self.folder, (self.name, file))


class _Rewriting(io.BytesIO):
    def __init__(self, path):
        super().__init__(path.read_bytes())
        self._path = path

    def __exit__(self, *exception):
        if (content := self.getvalue()) != self._path.read_bytes():
            self._path.write_bytes(content)
