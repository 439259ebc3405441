"""A user's file as bytes: unpacked by its content, and refused if it unpacks without end."""

import errno
import re
import sys
import tempfile
import weakref
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glassformer.errors import UserError, system_cause
from glassformer.phrases import Phrase

if TYPE_CHECKING:
    from zipfile import ZipFile

SAMPLE_BYTES = 4 << 20  # the format and the encoding are judged from this much
BLOCK_BYTES = 1 << 17
MAX_UNPACKED = 1 << 29  # bytes that any file may unpack to
MAX_RATIO = 200  # beyond that, times its packed size; real text stays under 20

_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "xz": rb"\xfd7zXZ\0",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "zip": rb"PK\x03\x04|PK\x05\x06",
    "tar": rb"(?s:.{257})ustar(\0|  \0)",
    "Parquet": rb"PAR1[\0-\x1f]",
    "Office": rb"\xd0\xcf\x11\xe0",
}
_FORMAT = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), start) for name, start in _SIGNATURES.items())
)
_COMPRESSIONS = ("gzip", "xz", "bzip2", "zstd")
# Members that make a zip a document, and not a folder.
_DOCUMENTS = {
    "word/document.xml": Phrase("a Word document. Save it as plain text"),
    "ppt/presentation.xml": Phrase("a PowerPoint file. Save its text as plain text"),
    "xl/workbook.bin": Phrase("a binary Excel workbook. Save it as .xlsx"),
    "META-INF/container.xml": Phrase("an EPUB book. Convert it to plain text"),
    "META-INF/manifest.xml": Phrase("an OpenDocument file. Save it as plain text, CSV or .xlsx"),
}


class NotText(UserError):
    """A binary file."""


@dataclass
class Allowance:
    """How much one file may unpack to. The members of a zip share it."""

    name: str
    n_packed: int
    n_unpacked: int = 0

    def spend(self, n_bytes: int) -> None:
        self.n_unpacked += n_bytes
        if self.n_unpacked > max(MAX_UNPACKED, MAX_RATIO * self.n_packed):
            raise UserError(
                f"{self.name} unpacks to over {MAX_UNPACKED >> 20:,} MiB, and over {MAX_RATIO} "
                "times its size. If it is real data, unpack it first."
            )

    def is_suspect(self, share_read: float) -> bool:
        """Whether the file is on its way past the limit.

        Unpacking is far quicker than what follows it, so a reader then runs ahead to find out.
        """
        return self.n_unpacked > MAX_RATIO * self.n_packed * share_read + MAX_UNPACKED // 256


class File:
    """An open file, pipe or member of a zip. It closes when nothing refers to it."""

    def __init__(
        self, stream: Any, name: str, outer: "File | None" = None, borrowed: bool = False
    ) -> None:
        self.name, self.outer, self._stream = name, outer, stream
        self._closing = ExitStack()
        weakref.finalize(self, self._closing.close)
        if not borrowed:
            self._closing.enter_context(stream)
        with _unpacking(name, "zip" if outer else None):
            self.allowance: Allowance = outer.allowance if outer else Allowance(name, _size(stream))
            packing = _format_of(stream.peek(16))
            self._packing = packing if packing in _COMPRESSIONS else None
        if outer and self._packing:
            raise _nested(name)
        if self._packing:
            unpack = _unpack if stream.seekable() else _unpack_pipe
            self._blocks = unpack(stream, self._packing, self.allowance)
        else:
            self._blocks = _read(stream, name, "zip" if outer else None)
        self.sample = next(self._blocks, b"")
        self.format = _format_of(self.sample)  # None for text, and for most that is not
        if self.format == "tar":
            raise NotText("{name} is a tar archive. Unpack it, and give the folder.", name=name)
        if self.format in _COMPRESSIONS:
            raise _nested(name)
        if self.format == "zip":
            self._look_into_zip()

    @classmethod
    def open(cls, path: Path) -> "File":
        with _unpacking(str(path), None):
            stream = Path(path).open("rb")  # noqa: SIM115
        return cls(stream, str(path))

    def blocks(self) -> Iterator[bytes]:
        for at in range(0, len(self.sample), BLOCK_BYTES):
            yield self.sample[at : at + BLOCK_BYTES]
        yield from self._blocks

    @cached_property
    def seekable(self) -> Any:
        """The content for a format that is read out of order, copied to disk if need be."""
        if self._stream.seekable() and not (self._packing or self.outer):
            return self._stream
        copy = self._closing.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        copy.writelines(self.blocks())
        if not (self._packing or self.outer):
            self.allowance.n_packed = copy.tell()
        return copy

    @cached_property
    def zip(self) -> "ZipFile":
        from zipfile import ZipFile

        with _unpacking(self.name, "zip"):
            return self._closing.enter_context(ZipFile(self.seekable))

    def members(self) -> list[str]:
        """The files in a zip, in the order of their names."""
        names = Counter(name for name in self.zip.namelist() if not name.endswith("/"))
        for name, count in names.items():
            if count > 1:
                raise UserError(f"{self.name} holds {name!r} twice. Unpack it first.")
        return sorted(names, key=lambda name: name.split("/"))

    def open_member(self, member: str) -> "File":
        with _unpacking(self.name, "zip"):
            stream = self.zip.open(member)
        return File(stream, f"{self.name}/{member}", outer=self)

    def _look_into_zip(self) -> None:
        from zipfile import ZIP_DEFLATED, ZIP_STORED

        entries, names = self.zip.infolist(), {x.replace("\\", "/") for x in self.zip.namelist()}
        for member, what in _DOCUMENTS.items():
            if member in names:
                raise NotText("{name} is {what}.", name=self.name, what=what)
        if "[Content_Types].xml" in names or "xl/workbook.xml" in names:
            self.format = "Excel"
        elif self.outer or self._packing:
            raise _nested(self.name)
        if any(entry.flag_bits & 1 for entry in entries):
            raise UserError("{name} is locked with a password. Unpack it first.", name=self.name)
        # Only for these two methods does `zipfile` stop at the size that a member declares.
        if any(entry.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for entry in entries):
            raise UserError(
                "{name} is a zip with a rare compression. Unpack it first.", name=self.name
            )
        self.allowance.spend(sum(entry.file_size for entry in entries))


def is_hidden(name: str) -> bool:
    """Whether a name, or a path inside a zip, is one that a system or a tool keeps for itself."""
    steps = set(name.split("/")) - {".", ".."}
    return any(step.startswith(".") or step in ("__pycache__", "__MACOSX") for step in steps)


def _format_of(opening: bytes) -> str | None:
    return found.lastgroup if (found := _FORMAT.match(opening)) else None


def _nested(name: str) -> UserError:
    return NotText("{name} is an archive inside an archive. Unpack the outer one first.", name=name)


def _size(stream: Any) -> int:
    """What is left of a file, or 0 for a pipe."""
    if not stream.seekable():
        return 0
    start = stream.tell()
    return stream.seek(0, 2) - stream.seek(start)


def _read(stream: Any, name: str, packing: str | None) -> Iterator[bytes]:
    """A large first block, then small ones. What a pipe has delivered is never held back."""
    with _unpacking(name, packing):
        waits = stream.seekable() or _format_of(stream.peek(16))
        yield stream.read(SAMPLE_BYTES) if waits else stream.read1()
        yield from iter(lambda: stream.read1(BLOCK_BYTES), b"")


def _unpack(stream: Any, packing: str, allowance: Allowance) -> Iterator[bytes]:
    start, spare, is_measured = stream.tell(), replace(allowance), False
    for block in _decompress(stream, packing, allowance):
        yield block
        at = stream.tell()
        if not is_measured and allowance.is_suspect((at - start) / allowance.n_packed):
            stream.seek(start)
            deque(_decompress(stream, packing, spare), maxlen=0)
            stream.seek(at)
            is_measured = True


def _unpack_pipe(stream: Any, packing: str, allowance: Allowance) -> Iterator[bytes]:
    blocks = _decompress(_CountedPipe(stream, allowance), packing, allowance)
    for block in blocks:
        yield block
        if allowance.is_suspect(1):
            with tempfile.TemporaryFile() as ahead:  # a pipe cannot be read twice
                ahead.writelines(blocks)
                ahead.seek(0)
                yield from iter(lambda: ahead.read(BLOCK_BYTES), b"")


def _decompress(stream: Any, packing: str, allowance: Allowance) -> Iterator[bytes]:
    with _unpacking(allowance.name, packing), _decompressor(stream, packing) as unpacked:
        block = unpacked.read(SAMPLE_BYTES)
        while block:
            allowance.spend(len(block))
            yield block
            block = unpacked.read(BLOCK_BYTES)


@dataclass
class _CountedPipe:
    """A pipe's packed size is what it has delivered so far."""

    stream: Any
    allowance: Allowance

    def read(self, n_bytes: int = -1) -> bytes:
        block = self.stream.read(n_bytes)
        self.allowance.n_packed += len(block)
        return block


def _decompressor(stream: Any, packing: str) -> Any:
    import bz2
    import gzip
    import lzma

    if packing != "zstd":
        openers: dict[str, Any] = {"gzip": gzip.open, "xz": lzma.open, "bzip2": bz2.open}
        return openers[packing](stream)
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    # Large dumps are packed with `--long=31`, which the default refuses.
    return zstd.open(stream, options={zstd.DecompressionParameter.window_log_max: 31})


@contextmanager
def _unpacking(name: str, packing: str | None) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each library has error classes of its own
        if isinstance(error, OSError) and error.strerror and error.errno != errno.EINVAL:
            cause = system_cause(error)
            raise UserError("Cannot read {name}: {cause}.", name=name, cause=cause) from error
        if not packing and not isinstance(error, OSError):
            raise
        raise damaged(name, packing or "", error) from error


def damaged(name: str, kind: str, error: BaseException) -> UserError:
    cause = " ".join(str(error).split())[:200]
    return UserError(
        "{name} is a damaged {kind} file ({cause}). Get a new copy.",
        name=name,
        kind=kind,
        cause=cause,
    )
