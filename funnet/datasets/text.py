"""From a table's file to its text."""

import codecs
import re
from pathlib import Path

import numpy as np

from funnet.datasets.binary import read_whole

_WORKBOOKS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"ARROW1"
# Any bytes decode as Windows-1252. Only these, beside plain letters, make no sense in another code page.
_SHARED = "[àáâäåçéëíîóôöúüß]"
_WESTERN = rf"(?i)(?<=[a-z]){_SHARED}ß?|{_SHARED}(?=[a-z])|(?<=[aeiou])ñ(?=[aeiou])|(?<![^ -~\n])[€°µ]"


def read_text(path: Path, encoding: str | None) -> bytes:
    """The file's text in UTF-8, with `\\n` for each line break. ARFF is made the CSV that it nearly is."""
    content = read_whole(path)
    if content.startswith(_WORKBOOKS):
        raise ValueError(f"{path} is a workbook, an archive or a binary table; save its table as CSV")
    remedy = "name its encoding, such as cp1252, cp1251 or gbk (encoding=, --encoding), or save it as UTF-8"
    try:
        if encoding or not content.isascii():
            content = _in_utf8(content, encoding)
    except (LookupError, UnicodeError):
        raise ValueError(f"{path} is not text in {encoding or 'UTF-8'}; {remedy}") from None
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if (at := content.find(b"\0")) >= 0:
        line = content.count(b"\n", 0, at) + 1
        raise ValueError(f"{path} is not a text table: line {line} has a zero byte; remove it, or {remedy}")
    is_arff = re.search(rb"(?im)^ *@attribute\s", content[: 2**16])
    return _arff_as_csv(content.decode(), path).encode() if is_arff else content


def is_saved_as(path: Path, text: bytes) -> bool:
    """Whether `read_text` left a file as it is. Any change would show in the size or at the start."""
    return path.stat().st_size == len(text) and text.startswith(np.fromfile(path, np.uint8, 2**16).tobytes())


def _in_utf8(content: bytes, encoding: str | None) -> bytes:
    if encoding or content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode(encoding or "utf-16").replace("\ufeff", "").encode()
    words = b"\n".join(set(content.translate(None, b"0123456789.-").splitlines()))  # These are few.
    if re.sub(_WESTERN, "", words.decode("cp1252", "replace")).isascii():
        return content.decode("cp1252").encode()
    has_marks = "\ufeff" in words.decode()  # Decoding refuses any other encoding.
    return content.replace(codecs.BOM_UTF8, b"") if has_marks else content


def _arff_as_csv(text: str, path: Path) -> str:
    """A line for each of the file's. The header takes the place of `@data`, and the lines above are blank."""
    names, rows = [], []
    for line in text.split("\n"):
        line = re.sub(r"""(?<![^\s,])'((?:[^'"\\]|\\.)*)'""", r'"\1"', line.strip())
        if attribute := re.match(r'(?i)@attribute\s+(".*?"|[^\s{]+)', line):
            names.append(attribute[1])
        elif line.startswith("{"):
            raise ValueError(f"{path} is a sparse ARFF file; save its table as CSV")
        is_row = not line.startswith(("@", "%"))
        rows.append(line if is_row else ",".join(names) if line.lower().startswith("@data") else "")
    return "\n".join(rows)
