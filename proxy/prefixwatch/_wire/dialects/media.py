"""What images, documents and audio cost, from each provider's guide. Never the length of their base64."""

import base64
import io
import re
from math import ceil

import imagesize
from msgspec import Struct

from prefixwatch._model.items import Block, Role

_HEADER_CHARS = 131_072  # of base64: enough to reach an image's size behind its metadata
_PDF_PAGE = re.compile(rb"/Type\s{0,4}/Page\b")
_AUDIO_BYTES_A_SECOND = 32_000  # 16 kHz, 16 bits, one channel; compressed audio is underestimated
_TEXT_BYTES_A_TOKEN = 4


class Rates(Struct, frozen=True):
    image: int  # the most that one costs, and the cost of one whose size is unknown
    page: int
    audio_second: int = 25
    patch_pixels: int = 0  # 0 where the size makes no difference
    patch_tokens: float = 1.0

    def block(self, role: Role, pointer: str, source: str, media_type: str) -> Block:
        """`source` is base64, a data URL, or a reference to content that the body does not hold."""
        if source.startswith("data:"):
            header, _, source = source.partition(",")
            media_type = header.removeprefix("data:")
        return Block("media", role, pointer=pointer, opaque=source, opaque_tokens=self._tokens(source, media_type))

    def _tokens(self, source: str, media_type: str) -> int:
        if media_type.startswith("audio"):
            return ceil(len(source) * 3 / 4 / _AUDIO_BYTES_A_SECOND) * self.audio_second
        if media_type.startswith("text"):
            return len(source) * 3 // 4 // _TEXT_BYTES_A_TOKEN
        if not media_type.startswith(("image", "video")):
            return max(1, len(_PDF_PAGE.findall(_decoded(source)))) * self.page
        width, height = imagesize.get(io.BytesIO(_decoded(source[:_HEADER_CHARS])))
        if not self.patch_pixels or min(width, height) <= 0:
            return self.image
        patches = ceil(width / self.patch_pixels) * ceil(height / self.patch_pixels)
        return min(self.image, ceil(patches * self.patch_tokens))


def _decoded(source: str) -> bytes:
    try:
        return base64.b64decode(source)
    except ValueError:
        return b""  # a URL or a file id


OPENAI = Rates(image=1844, page=1500, audio_second=10, patch_pixels=32, patch_tokens=1.2)
ANTHROPIC = Rates(image=1568, page=1500, patch_pixels=28)
GEMINI = Rates(image=1120, page=560)
