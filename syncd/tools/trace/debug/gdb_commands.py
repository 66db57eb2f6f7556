"""The `ocl` commands. This file runs in gdb's own Python, which may be old and lacks our packages.

It only reads the layer's structures (native/opencl_inspect.h) and manages gdb's breakpoints.
`syncctl` parses the arguments and writes the answers, at the other end of a socket.
"""

from __future__ import annotations

import itertools
import json
import os
import socket
from collections.abc import Iterator
from typing import Any

import gdb

_CALL_RETURNED = "The call has returned."
_CALL_INTERRUPTED = "The program stopped before the call returned."

_connection = socket.socket(fileno=int(os.environ["SYNCD_DEBUG_SOCKET"]))
_connection.set_inheritable(False)
_replies = _connection.makefile("rb")
_serials = itertools.count()
# By their index among the layer's rules.
_breakpoints: dict[int, OclBreakpoint] = {}
_is_frame_unshown = False


def _ask(request: str, **arguments: Any) -> Any:
    """Print the text that `syncctl` answers with, and return its result."""
    serial = next(_serials)
    _connection.sendall(json.dumps([serial, request, arguments]).encode() + b"\n")
    # Ctrl-C can leave an earlier reply unread.
    reply = next(each for each in map(json.loads, _replies) if each["serial"] == serial)
    gdb.write(reply["text"])
    if reply["error"]:
        raise gdb.GdbError(reply["error"])
    return reply["result"]


def _layer(name: str) -> gdb.Value | None:
    symbol = gdb.lookup_global_symbol(name) if gdb.selected_inferior().pid else None
    return symbol.value() if symbol else None


def _text(pointer: gdb.Value) -> str:
    return pointer.string("utf-8", "replace")


def _numbers(structure: gdb.Value, names: str) -> dict[str, Any]:
    return {name: int(structure[name]) for name in names.split()}


def _linked(node: gdb.Value) -> Iterator[gdb.Value]:
    while node:
        yield node
        node = node["next"]


def _argument(argument: gdb.Value) -> dict[str, Any]:
    fields, value = _numbers(argument, "is_set has_value size id offset"), argument["value"]
    size = fields["size"] if fields["size"] <= value.type.sizeof else 0
    return dict(fields, value=[int(value[index]) for index in range(size)])


def _stop_point() -> dict[str, Any] | None:
    point = _layer("syncd_stop_point")
    if point is None or not point["rules"]:
        return None
    launch, kernel = point["launch"], point["kernel"]
    fields = dict(_numbers(point, "site number"), call=_text(point["call"]))
    if kernel:
        fields["definition"] = int(kernel["definition"])
        count = int(kernel["argument_count"])
        # In a Fortran frame, gdb refuses to index a pointer.
        fields["arguments"] = [_argument(kernel["arguments"] + index) for index in range(count)]
        sizes = launch["global"], launch["local"], launch["offset"]
        dimensions = int(launch["dimensions"])
        fields["axes"] = [
            [int((each + axis).dereference()) if each else 0 for each in sizes]
            for axis in range(dimensions if launch["global"] and dimensions <= 3 else 0)
        ]
    return fields


def _snapshot(with_buffers: bool = True) -> dict[str, Any] | None:
    """Read what debug/snapshot.py describes. The layer's lists have the newest first."""
    inspector = _layer("syncd_inspector")
    if inspector is None:
        return None
    definitions, sources = {}, {}
    for each in _linked(inspector["definitions"]):
        definition = definitions[int(each)] = _numbers(each, "hash site")
        definition["declarations"] = _text(each["declarations"])
        definition["launches"] = int(each["first_of_name"]["launches"])
        if definition["hash"] not in sources:
            sources[definition["hash"]] = _text(each["source"])
    fields = "id kind root offset size flags site definition position"
    buffers = [
        dict(_numbers(each, fields), address=int(each))
        for each in (_linked(inspector["objects"]) if with_buffers else ())
        if each["id"]
    ]
    return {
        "definitions": definitions,
        "sources": sources,
        "buffers": buffers[::-1],
        "last_id": int(inspector["last_id"]),
        "stop": _stop_point(),
    }


class OclBreakpoint(gdb.Breakpoint):
    """All of these are on one function, which the layer calls only when some rule matches."""

    def __init__(self, index: int, rule: list[Any], description: str) -> None:
        super().__init__("syncd_stop")
        self.silent = True
        self.index, self.rule, self.description = index, rule, description
        self.matches = self.was_reached = False
        _breakpoints[index] = self

    def stop(self) -> bool:
        point = _layer("syncd_stop_point")
        self.matches = point is not None and bool(int(point["rules"]) >> self.index & 1)
        self.was_reached |= self.matches
        return self.matches


def _send_rules(_: object = None) -> None:
    _ask("rules", rules={at: each.rule for at, each in _breakpoints.items() if each.enabled})


def _on_deleted(deleted: gdb.Breakpoint) -> None:
    if isinstance(deleted, OclBreakpoint):
        del _breakpoints[deleted.index]
        _send_rules()


def _callers_frame() -> gdb.Frame | None:
    """The innermost frame that is not the layer's, the loader's or the C++ bindings'."""
    frame: gdb.Frame | None = gdb.newest_frame()
    layer = gdb.solib_name(gdb.newest_frame().pc())
    while frame:
        library, source = gdb.solib_name(frame.pc()) or "", frame.find_sal().symtab
        is_binding = source and "/CL/" in source.filename
        if library != layer and "/libOpenCL" not in library and not is_binding:
            break
        frame = frame.older()
    return frame


def _is_at_stop() -> bool:
    thread = gdb.selected_thread()
    return bool(thread and thread.is_stopped() and gdb.newest_frame().name() == "syncd_stop")


def _on_stop(event: gdb.StopEvent) -> None:
    """No command may be executed here: gdb would run the breakpoint's own commands, and hang."""
    global _is_frame_unshown
    _ask("stopped", signal=getattr(event, "stop_signal", None))
    # gdb lists every breakpoint on the function, including those that declined to stop.
    listed = getattr(event, "breakpoints", ())
    hit = [each for each in listed if isinstance(each, OclBreakpoint) and each.matches]
    if hit:
        names = [f"Breakpoint {each.number}, {each.description}" for each in hit]
        _ask("describe_stop", names=names, snapshot=_snapshot(with_buffers=False))
        if caller := _callers_frame():
            caller.select()
    _is_frame_unshown = bool(hit)


def _show_frame(_: None = None) -> None:
    global _is_frame_unshown
    if _is_frame_unshown and _is_at_stop() and gdb.selected_frame().find_sal().symtab:
        gdb.execute("frame")
    _is_frame_unshown = False


class LeaveLayer(gdb.Command):
    """Finish the OpenCL call, so that next and step go on in the program's own code."""

    def invoke(self, argument: str, from_tty: bool) -> None:
        caller = _callers_frame() if _is_at_stop() else None
        if not (caller and (called := caller.newer())):
            return
        line = caller.find_sal().line
        called.select()
        gdb.execute("finish")
        # An error is the only way in which a hook can cancel its command.
        if not caller.is_valid() or gdb.newest_frame() != caller:
            raise gdb.GdbError(_CALL_INTERRUPTED)
        if gdb.newest_frame().find_sal().line != line:
            raise gdb.GdbError(_CALL_RETURNED)


class Checked(gdb.Command):
    """Run a command of a batch, and report its failure. gdb reports only the last command's."""

    def invoke(self, argument: str, from_tty: bool) -> None:
        try:
            gdb.execute(argument)
        except gdb.error as error:
            if str(error) not in (_CALL_RETURNED, _CALL_INTERRUPTED):
                _ask("failed")
            gdb.write(f"{error}\n", gdb.STDERR)


def _on_exit(event: gdb.ExitedEvent) -> None:
    signal = gdb.convenience_variable("_exitsignal")
    code = 128 + int(signal) if signal is not None else getattr(event, "exit_code", None)
    if code is not None:
        enabled = [each for each in _breakpoints.values() if each.enabled]
        missed = [each.description for each in enabled if not each.was_reached]
        _ask("exited", code=code, missed=missed)


def _on_new_library(_: object) -> None:
    if gdb.selected_inferior().pid:
        _ask("running", has_layer=gdb.lookup_global_symbol("syncd_inspector") is not None)


def _set_breakpoint(words: list[str]) -> None:
    if not words:
        listed = [
            f"{each.number:<4}{each.description}" + ("" if each.enabled else " (disabled)")
            for each in _breakpoints.values()
        ]
        gdb.write("\n".join(listed or ["No ocl breakpoints."]) + "\n")
        return
    arguments = _ask("new_rule", words=words, taken=list(_breakpoints))
    # Capturing the output hides gdb's lines about the layer's function.
    gdb.execute(f"python OclBreakpoint(*{arguments!a})", to_string=True)
    added = _breakpoints[arguments[0]]
    _send_rules()
    gdb.write(f"Breakpoint {added.number} before {added.description}\n")


def _read_buffer(request: str, words: list[str]) -> None:
    if request == "save" and len(words) > 1:
        # gdb's `cd` does not move syncctl. Path.expanduser would raise for a name like ~out.
        words[1] = os.path.abspath(os.path.expanduser(words[1]))  # noqa: PTH100, PTH111
    address, offset, size = _ask(request, words=words, snapshot=_snapshot())
    read = _layer("syncd_read_buffer")
    assert read is not None
    # gdb passes arguments by the rules of the selected frame's language.
    language = gdb.parameter("language")
    gdb.execute("set language c", to_string=True)
    try:
        result: int | str = int(read(gdb.Value(address), gdb.Value(offset), gdb.Value(size)))
    except gdb.error as error:
        result = str(error).replace("\n", " ")
    finally:
        gdb.execute(f"set language {language}", to_string=True)
    _ask("finish_read", result=result, limit=gdb.parameter("print elements"))


class Ocl(gdb.Command):
    """Look at an OpenCL program's kernels and buffers.

    ocl kernels                  List the kernels, and where each was made.
    ocl buffers                  List the live buffers, and where each was made.
    ocl break kernel NAME[:N]    Stop before each launch of a kernel, or its Nth.
    ocl break buffer ID          Stop before any use of a buffer.
    ocl break                    List these breakpoints. Delete them as usual.
    ocl print ID [TYPE]          Print a buffer, or a part such as 3[100:120].
    ocl save ID FILE [TYPE]      Save a buffer as a .npy file, or else as raw bytes.

    TYPE is an OpenCL type such as float4. Before a launch, ID can be a parameter's name."""

    def invoke(self, argument: str, from_tty: bool) -> None:
        self.dont_repeat()
        try:
            self._run(*gdb.string_to_argv(argument))
        except Exception:
            _ask("failed")
            raise

    def _run(self, name: str = "help", *rest: str) -> None:
        words = list(rest)
        if name == "help":
            gdb.execute("help ocl")
        elif name == "break":
            _set_breakpoint(words)
        elif name in ("print", "save"):
            _read_buffer(name, words)
        else:
            _ask("listing", words=[name, *words], snapshot=_snapshot(name == "buffers"))

    def complete(self, text: str, word: str) -> list[str]:
        choices = {
            (): ["kernels", "buffers", "break", "print", "save"],
            ("break",): ["kernel", "buffer"],
        }
        before = tuple(text[: len(text) - len(word or "")].split())
        return [each for each in choices.get(before, ()) if each.startswith(word or "")]


Ocl("ocl", gdb.COMMAND_DATA)
Checked("ocl-checked", gdb.COMMAND_OBSCURE)
LeaveLayer("ocl-leave-layer", gdb.COMMAND_OBSCURE)
for _command in ("next", "step", "until"):
    gdb.execute(f"define hook-{_command}\nocl-leave-layer\nend")
gdb.events.breakpoint_modified.connect(_send_rules)
gdb.events.breakpoint_deleted.connect(_on_deleted)
gdb.events.stop.connect(_on_stop)
gdb.events.before_prompt.connect(_show_frame)
gdb.events.exited.connect(_on_exit)
gdb.events.new_objfile.connect(_on_new_library)
