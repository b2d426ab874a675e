"""Puts the user's own frames first in an error that their code has raised."""

from __future__ import annotations

import contextlib
import functools
import os
import sysconfig
import traceback
from pathlib import Path
from types import FrameType, TracebackType

FULL_VARIABLE = "SWAPRT_FULL_TRACEBACKS"
_PREFIX = "swaprt: "
_OURS = str(Path(__file__).parents[1]) + os.sep, contextlib.__file__
_LIBRARIES = *_OURS, *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
_PASSING_ON = "_wrapped_call_impl", "_call_impl", "handle_torch_function"  # torch's


def annotate(error: BaseException, text: str) -> None:
    """For an error that has come through the user's function."""
    error.add_note(_PREFIX + text)


@functools.cache
def is_users(file: str) -> bool:
    """Whether this source file is neither swaprt's, nor Python's, nor an installed library's."""
    if file.startswith(_LIBRARIES):
        return False
    path = Path(file)
    return not any(own.name in _installed_in(own.parent) for own in (path, *path.parents))


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    """The packages that pip has put there, as it does for `--user` and `--target`."""
    records = (record.read_text(errors="replace") for record in folder.glob("*.dist-info/RECORD"))
    return {line.partition(",")[0].partition("/")[0] for record in records for line in record.splitlines()}


def users_line(innermost: FrameType | None = None) -> str:
    """The innermost one that is running, as in a traceback."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(innermost)]
    file, line = next((entry for entry in frames if is_users(entry[0])), frames[0])
    return f"{file}, line {line}"


class UsersFramesOnly(contextlib.ContextDecorator):
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, frames: TracebackType | None) -> None:
        if error is None or os.environ.get(FULL_VARIABLE):
            return
        if any(note.startswith(_PREFIX) for note in getattr(error, "__notes__", ())):
            error.__traceback__ = _without_ours(frames)


def frames_of(error: BaseException) -> str:
    return "".join(traceback.format_tb(_without_ours(error.__traceback__), -20))


def is_ours(file: str) -> bool:
    return file.startswith(_OURS[0])


def _without_ours(frames: TracebackType | None) -> TracebackType | None:
    kept, result = [], None
    while frames is not None:
        code = frames.tb_frame.f_code
        if not code.co_filename.startswith(_OURS) and code.co_name not in _PASSING_ON:
            kept.append(frames)
        frames = frames.tb_next
    for entry in reversed(kept):
        result = TracebackType(result, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return result
