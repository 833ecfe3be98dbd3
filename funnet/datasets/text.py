"""From a table's file to its lines of text."""

import contextlib
import io
import re
from pathlib import Path

from funnet.datasets.binary import read_whole

_WORKBOOKS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"ARROW1"

# Nearly any bytes decode as Windows-1252, so each character must stand where a Western language puts it.
_WESTERN = re.compile(
    r"""(?ix)
      # Letters that the other Latin code pages share, in a word with plain letters.
      (?<=[a-z])(?:çã|çõ|ää|öö|éé|[äöü]ß|[àáâäåçéëíîóôöúüß]) | \b[àáâäåçéíîóôöúü](?=[a-z]) | \ [àé]\ (?=[a-z])
      # Letters whose bytes are č, ę, ń, ă, ő, ď, ű, ś, ć, ř, ě, ň and ů in Central Europe.
    | è(?=[^\Waeiou]{1,2}e|s\b) | (?<=[ft])è\b | ê(?=[clmnstv]) | (?<=[aeiou])ñ(?=[aeiouáéíó]) | [ãõ](?=[oe])
    | (?<=[aou])ï(?=[a-z]) | (?<=[aor])û(?=[a-z]) | œ(?=[iu]) | (?<![aeiouáéí])[æø](?=[b-df-hj-np-tvy])
    | (?<=[b-df-hj-np-tv])ø\b | (?<=[ds])ì\b | (?<=[cilrt])ò\b | (?<=[io])ù\b
      # Punctuation, units, and signs that touch no letter.
    | (?<=\b[cdjlno])\u2019 | (?<=[a-z])\u2019(?=[st]\b) | “[ -~]+”(?!\w) | (?<=[a-z])[\xa0®™]
    | °(?=[cf]\b) | (?<=\bn)[°º] | µ(?=[a-z]{1,3}\b) | (?<=m)[²³]
    | (?<![^\s,;|"(/])[€£¥°±×©§\u2013\u2014\xa0](?![^\s,;|")/]) | \xa0€
    """
)


def read_lines(path: Path, encoding: str | None) -> list[str]:
    """The file's lines, with their line breaks. Those of Weka's ARFF are made the CSV that it nearly is."""
    content = read_whole(path)
    if content.startswith(_WORKBOOKS):
        raise ValueError(f"{path} is a workbook, an archive or a binary table; save its table as CSV")
    remedy = "name its encoding, such as gbk, cp1251 or cp1252 (encoding=, --encoding), or save it as UTF-8"
    try:
        lines = io.TextIOWrapper(io.BytesIO(content), encoding or _encoding(content)).readlines()
    except LookupError:
        raise ValueError(f"there is no encoding {encoding!r}; for {path}, {remedy}") from None
    except UnicodeError:
        raise ValueError(f"{path} is not text in {encoding or 'UTF-8'}; {remedy}") from None
    # Files that were joined keep their byte-order marks, and some programs pad a file's end.
    lines = [line.removeprefix("\ufeff") for line in lines]
    lines[-1:] = [line.rstrip("\0\x1a") for line in lines[-1:]]
    if b"\0" in content and (found := [at for at, line in enumerate(lines, 1) if "\0" in line]):
        raise ValueError(
            f"{path} is not a text table: line {found[0]} has a zero byte; remove it, or {remedy}"
        )
    first = next((line for line in lines if line.strip()[:1] not in ("", "%")), "")
    return _arff_as_csv(lines, path) if re.match(r"(?i)\s*@(relation|attribute)\s", first) else lines


def _encoding(content: bytes) -> str:
    """The encoding that the first bytes show, or UTF-8, unless that fails and the text is Western."""
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        return "utf-16"
    if b"\0" in content[:2]:
        return "utf-16-le" if content[0] else "utf-16-be"
    with contextlib.suppress(UnicodeError):
        if content.isascii() or content.decode():
            return "utf-8"
    lines = set(content.translate(None, b"0123456789.+-").splitlines())  # Without their numbers, few differ.
    texts = (line.decode("cp1252", "replace") for line in lines if not line.isascii())
    return "cp1252" if all(_WESTERN.sub("", text).isascii() for text in texts) else "utf-8"


def _arff_as_csv(lines: list[str], path: Path) -> list[str]:
    """A line for each of the file's. The header takes the place of `@data`, and the lines above are blank."""
    names, rows = [], []
    for line in lines:
        line = re.sub(r"""(?<![^\s,])'((?:[^'"\\]|\\.)*)'""", r'"\1"', line.strip())
        if attribute := re.match(r'(?i)@attribute\s+(".*?"|[^\s{]+)', line):
            names.append(attribute[1])
        elif line.startswith("{"):
            raise ValueError(f"{path} is a sparse ARFF file; save its table as CSV")
        is_row = not line.startswith(("@", "%"))
        rows.append((line if is_row else ",".join(names) if line.lower().startswith("@data") else "") + "\n")
    return rows
