"""The handheld's answers to calls about files. Each method is named after its call."""

from collections import deque
from dataclasses import dataclass

from syncd.simulator.file_system import OpenFile
from syncd.simulator.handles import Handles
from syncd.simulator.machine import Machine
from syncd.simulator.options import Quirk
from syncd.wince.rapi import calls, results
from syncd.wince.win32 import Attribute, CallFailed, Disposition, Error, Find, from_filetime

MAX_READ_BYTES = 2**24

_SPECIAL_FOLDERS = {
    0x00: r"\My Documents",
    0x02: r"\Windows\Start Menu\Programs",
    0x05: r"\My Documents",
    0x06: r"\Windows\Favorites",
    0x07: r"\Windows\StartUp",
    0x08: r"\Windows\Recent",
    0x0B: r"\Windows\Start Menu",
    0x10: r"\My Documents",
    0x14: r"\Windows\Fonts",
    0x16: r"\Windows\Favorites",
    0x26: r"\Program Files",
}
_HIDDEN_MODULE = Attribute.HIDDEN | Attribute.SYSTEM | Attribute.ROM_MODULE


@dataclass
class FileCalls:
    machine: Machine
    handles: Handles

    def create_file(self, call: calls.CreateFile) -> int:
        mode = (call.access, call.share, call.disposition, call.attributes)
        return self.handles.add(self.machine.files.open(call.path, *mode))

    def read_file(self, call: calls.ReadFile) -> bytes:
        if call.size > MAX_READ_BYTES:
            raise CallFailed(Error.NOT_ENOUGH_MEMORY)
        return self._file(call.handle).read(call.size)

    def write_file(self, call: calls.WriteFile) -> int:
        return self._file(call.handle).write(call.data)

    def close_handle(self, call: calls.CloseHandle) -> None:
        file = self.handles.get(call.handle, object)
        if isinstance(file, OpenFile) and file.written and self._has(Quirk.CLOSE_SETS_FILE_TIME):
            file.set_time(self.machine.clock.now())
        self.handles.close(call.handle, object)

    def set_file_pointer(self, call: calls.SetFilePointer) -> results.LongWord:
        distance = call.distance
        if call.distance_high is not None:
            distance = call.distance_high * 2**32 + distance % 2**32
        high, low = divmod(self._file(call.handle).seek(distance, call.method), 2**32)
        return results.LongWord(low, high)

    def get_file_size(self, call: calls.GetFileSize) -> results.LongWord:
        high, low = divmod(self._file(call.handle).size, 2**32)
        return results.LongWord(low, high if call.want_high else None)

    def set_file_time(self, call: calls.SetFileTime) -> None:
        file = self._file(call.handle)
        if self._has(Quirk.REFUSES_FILE_TIMES):
            raise CallFailed(Error.NOT_SUPPORTED)
        if call.written and not self._has(Quirk.IGNORES_FILE_TIMES):
            file.set_time(from_filetime(call.written) - self.machine.store.time_shift)

    def get_file_attributes(self, call: calls.GetFileAttributes) -> int:
        return self.machine.store.describe(self.machine.store.existing(call.path)).attributes

    def set_file_attributes(self, call: calls.SetFileAttributes) -> None:
        self.machine.files.set_attributes(call.path, call.attributes)

    def create_directory(self, call: calls.CreateDirectory) -> None:
        self.machine.files.make_folder(call.path)

    def remove_directory(self, call: calls.RemoveDirectory) -> None:
        self.machine.files.remove_folder(call.path)

    def delete_file(self, call: calls.DeleteFile) -> None:
        self.machine.files.delete(call.path)

    def move_file(self, call: calls.MoveFile) -> None:
        self.machine.files.move(call.source, call.target)

    def copy_file(self, call: calls.CopyFile) -> None:
        disposition = Disposition.CREATE_NEW if call.fail_if_exists else Disposition.CREATE_ALWAYS
        self.machine.files.copy(call.source, call.target, disposition)

    def get_special_folder_path(self, call: calls.GetSpecialFolderPath) -> str:
        if call.folder not in _SPECIAL_FOLDERS:
            raise CallFailed(Error.INVALID_PARAMETER)
        if len(path := _SPECIAL_FOLDERS[call.folder]) >= call.capacity:
            raise CallFailed(Error.INSUFFICIENT_BUFFER)
        return path

    def find_first_file(self, call: calls.FindFirstFile) -> results.Search:
        try:
            if not (entries := deque(self.machine.store.find(call.pattern))):
                raise CallFailed(Error.NO_MORE_FILES)
        except CallFailed:
            if self._has(Quirk.FIND_GIVES_NO_ERROR):
                raise CallFailed(0) from None
            raise
        return results.Search(self.handles.add(entries), entries.popleft())

    def find_next_file(self, call: calls.FindNextFile) -> results.FindData:
        entries: deque[results.FindData] = self.handles.get(call.handle, deque)
        if not entries:
            raise CallFailed(Error.NO_MORE_FILES)
        return entries.popleft()

    def find_close(self, call: calls.FindClose) -> None:
        self.handles.close(call.handle, deque)

    def find_all_files(self, call: calls.FindAllFiles) -> list[results.FindData]:
        try:
            entries = self.machine.store.find(call.pattern)
        except CallFailed:
            # The recorded exchanges show a missing folder as an empty one, in both generations.
            return []
        return [entry for entry in entries if _passes(entry.attributes, call.flags)]

    def _has(self, quirk: Quirk) -> bool:
        return quirk in self.machine.options.quirks

    def _file(self, handle: int) -> OpenFile:
        return self.handles.get(handle, OpenFile)


def _passes(attributes: int, flags: int) -> bool:
    return not (
        (flags & Find.SKIP_HIDDEN and attributes & Attribute.HIDDEN)
        or (flags & Find.FOLDERS_ONLY and not attributes & Attribute.FOLDER)
        or (flags & Find.SKIP_ROM_MODULES and attributes & _HIDDEN_MODULE == _HIDDEN_MODULE)
    )
