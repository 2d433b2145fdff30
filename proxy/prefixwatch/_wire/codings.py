"""Decoding a copy of a compressed body, within a bound. The original is what gets forwarded."""

from prefixwatch._aiohttp.streams import decompressor
from prefixwatch._wire.body import Unreadable
from prefixwatch._wire.bounds import OutOfBounds


def is_encoded(coding: str) -> bool:
    return coding.lower() not in ("", "identity")


class Decoder:
    def __init__(self, coding: str, max_bytes: int) -> None:
        decompress = decompressor(coding.lower())
        if decompress is None:
            raise Unreadable("its Content-Encoding is not gzip, deflate, br or zstd")
        self._decompress, self._max_bytes = decompress, max_bytes

    def decode(self, chunk: bytes) -> bytes:
        try:
            decoded = self._decompress(chunk, self._max_bytes + 1)
        except Exception as error:  # each library has an error of its own, with no common base
            raise Unreadable("it is not encoded as its Content-Encoding says") from error
        if len(decoded) > self._max_bytes:
            raise OutOfBounds(
                f"decoded, the body is larger than the {self._max_bytes:,} bytes of network.max_body_bytes"
            )
        return decoded
