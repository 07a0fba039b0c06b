"""The lines of a file or of standard input: decompressed, decoded, and read a block at a time."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import stat
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from typing import Any

MAX_LINE = 100_000
"""The most characters in a line or a record, counting columns that are ignored."""
MAX_UNPACKED_BYTES, MAX_UNPACKED_LINES = 256 << 20, 5_000_000
"""How far a compressed file may expand, when all of it is to be kept in memory."""
BLOCK_BYTES, SAMPLE_LINES = 1 << 18, 1000
NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # a byte that cannot be decoded becomes a surrogate

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_OTHER_FILES = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a spreadsheet or a zip archive; save it as CSV, or unpack it",
    (b"\x28\xb5\x2f\xfd",): "compressed with Zstandard; unpack it",
    (b"PAR1\x15",): "a Parquet file; save it as CSV",
}
_BYTE_ORDER_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "UTF-32",  # before UTF-16, whose mark begins the same way
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "UTF-16",
    (codecs.BOM_UTF8,): "UTF-8-SIG",
}


class Lines:
    """Yields lines that end in "\\n" or "\\r", apart from the last. `waiting` holds those that have arrived: while
    there are any, taking a line cannot block."""

    def __init__(self, name: str, blocks: Iterator[list[str]], number: int = 0) -> None:
        self.name, self.number, self.latest = name, number, ""
        self.waiting: deque[str] = deque()
        self._blocks = blocks

    def __iter__(self) -> Iterator[str]:
        while self.waiting or self._fill():
            self.number += 1
            self.latest = self.waiting.popleft()
            yield self.latest

    def _fill(self) -> bool:
        self.waiting.extend(next(self._blocks, []))
        return bool(self.waiting)

    def sample(self) -> list[str]:
        """The next lines, without taking them."""
        return list(islice(self.waiting, SAMPLE_LINES)) if self.waiting or self._fill() else []

    def skip_to(self, number: int) -> None:
        """Drop the lines up to and including this one."""
        for _ in zip(range(self.number, number), self):
            pass

    def error(self, cause: object, number: int | None = None) -> ValueError:
        """An error about a line, by default the one last taken."""
        return ValueError(f"{self.name}, line {number or self.number}: {cause}")


@contextmanager
def open_lines(path: str | os.PathLike[str], encoding: str | None, *, is_streamed: bool) -> Iterator[Lines]:
    """The path "-" is standard input. A caller that `is_streamed` keeps no lines, so it may read any amount."""
    is_stdin = path == "-"
    name = "standard input" if is_stdin else os.fspath(path)
    with ExitStack() as stack:
        file = stack.enter_context(open(sys.stdin.fileno() if is_stdin else path, "rb", closefd=not is_stdin))
        may_pause = is_streamed and not stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        start, is_limited = file.peek(), False
        for signature, decompress in _DECOMPRESSORS.items():
            if re.match(signature, start):
                file, is_limited = stack.enter_context(decompress(file)), not is_streamed
        yield Lines(name, _line_blocks(_byte_blocks(file, name, may_pause), name, encoding, is_limited))


def _byte_blocks(file: io.BufferedIOBase, name: str, may_pause: bool) -> Iterator[tuple[bytes, bool]]:
    """Each block, and whether it is the last. `read1` takes what has arrived and waits for no more, on any system."""
    is_last = False
    while not is_last:
        try:
            block = file.read1(BLOCK_BYTES) if may_pause else file.read(BLOCK_BYTES)
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise ValueError(f"{name} is damaged or cut short: {error}") from None
        is_last = not block if may_pause else len(block) < BLOCK_BYTES
        yield block, is_last


def _codec(start: bytes, name: str, encoding: str | None) -> str:
    """How to decode a file that begins with `start`."""
    for signatures, kind in _OTHER_FILES.items():
        if start.startswith(signatures):
            raise ValueError(f"{name} is {kind}")
    codec = next((codec for marks, codec in _BYTE_ORDER_MARKS.items() if start.startswith(marks)), encoding or "UTF-8")
    try:
        "".encode(codec)
    except LookupError:
        raise ValueError(f"there is no text encoding {codec!r}; give --encoding one such as cp1252") from None
    return codec


def _line_blocks(
    blocks: Iterator[tuple[bytes, bool]], name: str, encoding: str | None, is_limited: bool
) -> Iterator[list[str]]:
    """The whole lines of each block that has some. The lines before a bad one come before its error."""
    first = next(blocks)
    codec = _codec(first[0], name, encoding)
    decoder = codecs.getincrementaldecoder(codec)("surrogateescape")
    not_text = f"this is not {codec.removesuffix('-SIG')} text; name its encoding, as in --encoding cp1252"
    unfinished, count, size = "", 0, 0
    for block, is_last in chain([first], blocks):
        try:
            text = unfinished + decoder.decode(block, final=is_last)
        except UnicodeError:
            raise ValueError(f"{name}: {not_text}") from None
        # Python's csv module writes "\r\r\n" on Windows.
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n")
        lines = io.StringIO(text, newline="").readlines()
        unfinished = lines.pop() if lines and not is_last and not text.endswith("\n") else ""
        if unfinished == "\r" and lines and lines[-1].endswith("\r"):  # the next block may make it "\r\r\n"
            unfinished = lines.pop() + unfinished

        if NOT_TEXT.search(text) or max(map(len, [*lines, unfinished])) > MAX_LINE:
            for i, line in enumerate([*lines, unfinished]):
                if cause := _fault(line, not_text):
                    if i:
                        yield lines[:i]
                    raise ValueError(f"{name}, line {count + i + 1}: {cause}")
        count, size = count + len(lines), size + len(block)
        if is_limited and (count > MAX_UNPACKED_LINES or size > MAX_UNPACKED_BYTES):
            limits = f"{MAX_UNPACKED_BYTES >> 20} MB or {MAX_UNPACKED_LINES:,} lines"
            raise ValueError(f"{name} expands to more than {limits}; unpack it first")
        if lines:
            yield lines


def _fault(line: str, not_text: str) -> str | None:
    if len(line) > MAX_LINE:
        return f"the line is longer than {MAX_LINE:,} characters"
    if NOT_TEXT.search(line):
        return not_text + ", or remove its NUL characters" * ("\0" in line)
    return None
