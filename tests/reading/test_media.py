"""Ordinary files are measured, and no file takes more work than its size allows."""

import base64
import struct
import sys
import tracemalloc
import zlib

import pytest

from prefixwatch._model.items import Media
from prefixwatch._wire.dialects.media import ANTHROPIC
from prefixwatch._wire.dialects.pdf import page_count
from tests.support import media, raw

CATALOG = b"<</Type/Catalog/Pages 2 0 R>>"
JPEG_SIZE = b"\xff\xc0" + struct.pack(">HBHHB", 17, 8, 560, 280, 3) + bytes(9)


def written(*objects, first=1):
    body = b"".join(b"%d 0 obj\n%b\nendobj\n" % numbered for numbered in enumerate(objects, first))
    return b"%PDF-1.5\n" + body + b"trailer\n<</Root 1 0 R>>\n%%EOF\n"


def tree(pages, count=None):
    return CATALOG, b"<</Type/Pages/Count %b>>" % (count or b"%d" % pages), *[b"<</Type/Page/Parent 2 0 R>>"] * pages


def stream(entries, content):
    return b"<<%b/Length %d>>\nstream\n%b\nendstream" % (entries, len(content), content)


def compressed(entries, content):
    return stream(entries + b"/Filter/FlateDecode", zlib.compress(content, 9))


def box(kind, content):
    return struct.pack(">I", 8 + len(content)) + kind + content


@pytest.mark.parametrize(
    ("pdf", "pages"),
    [
        (lambda: written(*tree(3)), 3),
        (lambda: written(*tree(3)).replace(b"\n", b"\r"), 3),
        (lambda: base64.b64decode(media.pdf(1)), 1),
        (lambda: base64.b64decode(media.pdf(3000)), 3000),
        (lambda: written(*tree(3, count=b"6 0 R"), b"3"), 3),
        (lambda: written(*tree(3), b"<</Type/Outlines/Count 5>>"), 3),
        (lambda: written(*tree(5)) + written(b"<</Type/Pages/Count 2>>", first=2), 2),
        (lambda: written(*tree(2), stream(b"/Type/EmbeddedFile", written(*tree(9)))), 2),
        (lambda: written(*tree(3))[:60], None),
        (lambda: written(*tree(3, count=b"90000")), None),
    ],
    ids=["plain", "CR", "packed", "long", "indirect", "outline", "updated", "attachment", "cut short", "false count"],
)
def test_a_pdfs_pages(pdf, pages):
    assert page_count(pdf()) == pages


@pytest.mark.parametrize(
    "image",
    [
        base64.b64decode(media.png(280, 560)),
        b"\xff\xd8" + (b"\xff\xe2" + struct.pack(">H", 2002) + bytes(2000)) * 30 + JPEG_SIZE,
        b"GIF89a" + struct.pack("<HH", 280, 560) + bytes(30),
        b"RIFF\0\0\0\0WEBPVP8X" + bytes(8) + (279).to_bytes(3, "little") + (559).to_bytes(3, "little"),
    ],
    ids=["PNG", "JPEG", "GIF", "WebP"],
)
def test_an_images_size(image):
    assert ANTHROPIC.of("image", media.encoded(image)).tokens == 200


EXPENSIVE = {
    "cross-references": lambda: written(compressed(b"/Type/XRef/W[1 1 1]/Size 1000000", b"\2\3\0" * 10**6)),
    "empty cross-references": lambda: written(stream(b"/Type/XRef/W[0 0 0]/Size 900000000", b"")),
    "a huge object stream": lambda: written(compressed(b"/Type/ObjStm/N 1/First 4", b"1 0 " + bytes(20 << 20))),
    "many object streams": lambda: written(*[compressed(b"/Type/ObjStm/N 1/First 4", b"1 0 " + bytes(10**5))] * 50),
    "many packed objects": lambda: written(compressed(b"/Type/ObjStm/N 500000/First 2000000", b"1 0 " * 500_000)),
    "many objects": lambda: b"%PDF" + b" obj" * 5000,
    "a circle": lambda: written(CATALOG, b"<</Count 2 0 R>>"),
    "deep nesting": lambda: written(b"[" * 10_000),
    "a padded JPEG": lambda: b"\xff\xd8" + bytes(90_000) + JPEG_SIZE,
    "extents": lambda: (
        box(b"ftyp", b"heic" + bytes(4))
        + box(b"meta", bytes(4) + box(b"iloc", bytes(6) + b"\0\x64" + b"\0\1\0\0\xff\xff" * 100))
    ),
    "an endless number": lambda: b"P1 " + b"1" * 90_000,
    "an endless width": lambda: b'<svg height="1" width="%b">' % (b"9" * 400),
}


@pytest.mark.parametrize("shape", EXPENSIVE)
def test_an_expensive_file_takes_little_work_and_its_size_is_unknown(shape):
    data, calls = media.encoded(EXPENSIVE[shape]()), []
    tracemalloc.start()
    sys.setprofile(lambda *_: calls.append(None))
    try:
        measured = ANTHROPIC.of("file", data)
    finally:
        sys.setprofile(None)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert measured == Media(ANTHROPIC.page, min_tokens=0)
    assert len(calls) < 500 + len(data)
    assert peak < 100_000 + 80 * len(data)


async def test_files_of_unknown_size_are_never_refused_however_many(engine):
    sources = [{"type": "base64", "data": media.encoded(make())} for make in EXPENSIVE.values()]
    parts = [{"type": "document", "source": source} for source in sources if len(source["data"]) < 10_000] * 200
    turn = await engine.deliver(raw.exchange(raw.MESSAGES_PATH, {"model": raw.CLAUDE, "messages": [raw.user(*parts)]}))
    assert turn["tokens"]["estimated"] > turn["ledger"]["limit"]
    assert (turn["status"], turn["verdict"]) == (200, "new")
