"""The report of a fusion."""

from __future__ import annotations

import html
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ctypes import c_char_p, c_void_p
from pathlib import Path
from typing import Any

from onnx_fuse._errors import NotMetError, UsageError
from onnx_fuse._library import PathLike, call, encode, library

TEXT, JSON, HTML = 0, 2, 3
FORMATS_BY_SUFFIX = {".json": JSON, ".html": HTML}


def _render(handle: c_void_p, form: int) -> str:
    text = c_char_p()
    call(library.onnxfuse_report_render, handle, form, text)
    return (text.value or b"").decode(errors="replace")


class Report(Mapping[str, Any]):
    """What was fused, and why the rest was not. It reads as its JSON form: `report["summary"]["fused_blocks"]`."""

    def __init__(self, json_text: str) -> None:
        """Reads the JSON form, as `--report` or `save` wrote it."""
        self._json = json_text
        with self._native():
            self._fields: dict[str, Any] = json.loads(json_text)

    def __getitem__(self, key: str) -> Any:
        return self._fields[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        with self._native() as handle:
            return _render(handle, TEXT).rstrip("\n")

    def to_json(self) -> str:
        return self._json

    def to_html(self) -> str:
        """One page that works offline."""
        with self._native() as handle:
            return _render(handle, HTML)

    def save(self, path: PathLike) -> None:
        """Writes FILE.json or FILE.html."""
        form = FORMATS_BY_SUFFIX.get(Path(path).suffix.lower())
        if form is None:
            raise UsageError(f"{path} ends neither in .json nor in .html")
        with self._native() as handle:
            call(library.onnxfuse_report_save, handle, form, encode(path))

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and the notebook's apart.
        attributes = 'title="onnx-fuse report" sandbox="allow-scripts" style="width: 100%; height: 720px; border: 0"'
        return f'<div><iframe {attributes} srcdoc="{html.escape(self.to_html())}"></iframe></div>'

    @contextmanager
    def _native(self) -> Iterator[c_void_p]:
        handle = c_void_p()
        call(library.onnxfuse_report_parse, self._json.encode(), handle)
        try:
            yield handle
        finally:
            library.onnxfuse_report_destroy(handle)


def _adopt(handle: c_void_p) -> Report:
    """Turns the library's report into one of plain Python data, which can be pickled, and frees the former."""
    try:
        return Report(_render(handle, JSON))
    finally:
        library.onnxfuse_report_destroy(handle)


def call_for_report(function: Any, *arguments: object) -> Report:
    """Calls a function whose last result is a report. A NotMetError carries it."""
    handle = c_void_p()
    try:
        call(function, *arguments, handle)
    except NotMetError as error:
        error.report = _adopt(handle)
        raise
    return _adopt(handle)
