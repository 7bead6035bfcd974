"""Presses Ctrl-C at chosen places in the client's code."""

import dis
import gc
import inspect
import sys
from pathlib import Path

import gradwire

_PACKAGE = str(Path(gradwire.__file__).parent)
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_CALLS = {dis.opmap.get(name, -1) for name in ("CALL", "CALL_KW", "CALL_FUNCTION_EX")}
_END_OF_LOOP = dis.opmap["JUMP_BACKWARD"]


class CtrlC:
    """Raises KeyboardInterrupt once after each of `gaps` places, while its block runs.

    A place is wherever Python may handle a signal: a function's start, the return from a call, or
    the end of a loop's body. Places count only while `when()` is true, and the count goes on from
    one block to the next.
    """

    def __init__(self, *gaps, when=lambda: True):
        self.when = when
        self.gaps = list(gaps)
        self.places = 0
        self.pressed = []
        self._previous = {}

    def __enter__(self):
        self._outer = sys.gettrace(), sys.getprofile()
        # Finalizers of earlier garbage would count as places, so a seed would not repeat.
        self._was_collecting = gc.isenabled()
        gc.disable()
        sys.setprofile(self._trace_again)
        sys.settrace(self._on_call)
        return self

    def __exit__(self, *_):
        sys.setprofile(self._outer[1])
        sys.settrace(self._outer[0])
        self._previous.clear()
        if self._was_collecting:
            gc.enable()

    def _trace_again(self, frame, *_):
        """Python stops tracing when a trace function raises."""
        if sys.gettrace() is None:
            sys.settrace(self._on_call)
            while frame:
                frame.f_trace = self._watch(frame)
                frame = frame.f_back

    def _watch(self, frame):
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            return None
        frame.f_trace_opcodes, frame.f_trace_lines = True, False
        return self._on_instruction

    def _on_call(self, frame, *_):
        if (trace := self._watch(frame)) and not frame.f_code.co_flags & _RESUMABLE:
            self._pass(frame)
        return trace

    def _on_instruction(self, frame, event, _):
        previous = self._previous.pop(id(frame), None)
        if event == "opcode":
            current = frame.f_code.co_code[frame.f_lasti]
            # Before the jump, since its target may be a `try` line, which no handler covers.
            if previous in _CALLS or current == _END_OF_LOOP:
                self._pass(frame)
            self._previous[id(frame)] = current
        return self._on_instruction

    def _pass(self, frame):
        self.places += 1
        if self.gaps and self.when():
            self.gaps[0] -= 1
            if self.gaps[0] < 0:
                del self.gaps[0]
                self.pressed.append(f"{frame.f_code.co_name}, line {frame.f_lineno}")
                raise KeyboardInterrupt
