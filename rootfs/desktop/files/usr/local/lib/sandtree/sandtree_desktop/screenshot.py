"""The screen as a PNG."""

import json
import struct
import zlib

from Xlib import X
from Xlib.display import Display


def take(display: Display) -> bytes:
    """A line of JSON, and then the picture."""
    screen = display.screen()
    width, height = screen.width_in_pixels, screen.height_in_pixels
    pointer = screen.root.query_pointer()
    pixels = screen.root.get_image(0, 0, width, height, X.ZPixmap, 0xFFFFFFFF).data
    line = json.dumps({"width": width, "height": height, "x": pointer.root_x, "y": pointer.root_y})
    return f"{line}\n".encode() + png(width, height, pixels)


def png(width: int, height: int, bgrx: bytes) -> bytes:
    rgb = bytearray(3 * width * height)
    rgb[0::3], rgb[1::3], rgb[2::3] = bgrx[2::4], bgrx[1::4], bgrx[0::4]
    # Each row starts with its filter, which is none.
    rows = b"".join(b"\0" + rgb[start : start + 3 * width] for start in range(0, len(rgb), 3 * width))
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows, 3)) + chunk(b"IEND", b"")


def chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
