"""From a table's file to its text."""

import io
import re
from pathlib import Path

from funnet.datasets.binary import read_whole

_WORKBOOKS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"ARROW1"
# Any bytes decode as Windows-1252. Only these, beside plain letters, make no sense in another code page.
_SHARED = "[àáâäåçéëíîóôöúüß]"
_WESTERN = rf"(?i)(?<=[a-z]){_SHARED}ß?|{_SHARED}(?=[a-z])|(?<=[aeiou])ñ(?=[aeiou])|(?<![^ -~\n])[€°µ]"


def read_text(path: Path, encoding: str | None) -> str:
    """The file's text, with `\\n` for each line break. Weka's ARFF is made the CSV that it nearly is."""
    content = read_whole(path)
    if content.startswith(_WORKBOOKS):
        raise ValueError(f"{path} is a workbook, an archive or a binary table; save its table as CSV")
    if encoding is None and not content.isascii():
        words = content.translate(None, b"0123456789.-").decode("cp1252", "replace")
        is_western = re.sub(_WESTERN, "", "\n".join(set(words.splitlines()))).isascii()
        encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "cp1252" if is_western else None
    remedy = "name its encoding, such as cp1252, cp1251 or gbk (encoding=, --encoding), or save it as UTF-8"
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding or "utf-8").read().replace("\ufeff", "")
    except (LookupError, UnicodeError):
        raise ValueError(f"{path} is not text in {encoding or 'UTF-8'}; {remedy}") from None
    if (at := text.find("\0")) >= 0:
        line = text.count("\n", 0, at) + 1
        raise ValueError(f"{path} is not a text table: line {line} has a zero byte; remove it, or {remedy}")
    return _arff_as_csv(text, path) if re.search(r"(?im)^ *@attribute\s", text[: 2**16]) else text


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
