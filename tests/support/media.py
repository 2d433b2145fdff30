"""Files as clients attach them, in base64."""

import base64
import io
import struct
import zlib

from tests.support.chance import chance


def encoded(data, *, url_safe=False):
    return (base64.urlsafe_b64encode(data).rstrip(b"=") if url_safe else base64.b64encode(data)).decode()


def png(width, height, **options):
    """A header that gives the size, and noise in place of the pixels."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    chunk = struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header))
    return encoded(b"\x89PNG\r\n\x1a\n" + chunk + chance.randbytes(3000), **options)


def noise(size, **options):
    return encoded(chance.randbytes(size), **options)


def pdf(pages, **options):
    """As most programs write one: its pages are in a compressed stream, where no search of the bytes finds them."""
    kids = " ".join(f"{3 + page} 0 R" for page in range(pages))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Count {pages}/Kids[{kids}]>>"]
    objects += ["<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]>>"] * pages
    count, index, text = len(objects), "", ""
    for number, one in enumerate(objects, 1):
        index, text = f"{index}{number} {len(text)} ", f"{text}{one} "
    file = io.BytesIO()
    file.write(b"%PDF-1.5\n")

    def write_stream(number, entries, content):
        at, packed = file.tell(), zlib.compress(content)
        file.write(f"{number} 0 obj\n<<{entries}/Filter/FlateDecode/Length {len(packed)}>>\nstream\n".encode())
        file.write(packed + b"\nendstream\nendobj\n")
        return at

    holder = write_stream(count + 1, f"/Type/ObjStm/N {count}/First {len(index)}", (index + text).encode())
    rows = [(0, 0, 0), *[(2, count + 1, at) for at in range(count)], (1, holder, 0), (1, file.tell(), 0)]
    table = b"".join(struct.pack(">BIH", *row) for row in rows)
    start = write_stream(count + 2, f"/Type/XRef/Size {count + 3}/W[1 4 2]/Root 1 0 R", table)
    file.write(f"startxref\n{start}\n%%EOF\n".encode())
    return encoded(file.getvalue(), **options)
