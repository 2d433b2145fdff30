"""Reading bodies."""

from collections.abc import Callable

from aiohttp import StreamReader
from aiohttp.compression_utils import BrotliDecompressor, DecompressionBaseHandler, ZLibDecompressor, ZSTDDecompressor

_DECOMPRESSORS: dict[str, Callable[[], DecompressionBaseHandler]] = {
    "gzip": lambda: ZLibDecompressor("gzip"),
    "deflate": ZLibDecompressor,
    "br": BrotliDecompressor,
    "zstd": ZSTDDecompressor,
}


def decompressor(coding: str) -> Callable[[bytes, int], bytes] | None:
    """A function that takes the next chunk of one body and a limit on its output, or None for an unknown coding."""
    make = _DECOMPRESSORS.get(coding)
    return make().decompress_sync if make else None


def read_buffered(reader: StreamReader) -> bytes:
    """The bytes that arrived before a connection broke. The public methods raise the error without returning them."""
    return reader._read_nowait(-1)


def bytes_received(reader: StreamReader) -> int:
    return reader.total_bytes
