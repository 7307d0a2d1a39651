"""The format of an input file, from its content, --data_format and its name."""

import json
import re

from gpt_static.config.prepare import PrepareConfig
from gpt_static.errors import InputError
from gpt_static.prepare import text_file
from gpt_static.prepare.arrow import is_arrow
from gpt_static.prepare.containers import HEAD_BYTES, Member

_PACKED = r"(\.(gz|gzip|zst|zstd|xz|bz2))*$"
_JSON_NAME = re.compile(r"\.(jsonl|json|ndjson)" + _PACKED, re.IGNORECASE)
_TEXT_NAME = re.compile(r"\.(txt|text|md)" + _PACKED, re.IGNORECASE)
_CSV_NAME = re.compile(r"\.(csv|tsv)" + _PACKED, re.IGNORECASE)
_ARROW_NAME = re.compile(r"\.(arrows?|feather)" + _PACKED, re.IGNORECASE)
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_OBJECT_LINE = re.compile(r'\s*\{\s*".*\}\s*')
# A value that is cut, such as -Infinity or an escape, fails at most this far from the cut.
_CUT_CHARACTERS = 16


def format_of(member: Member, config: PrepareConfig) -> str:
    """JSON, text, CSV (whatever its delimiter), raw_TSV, parquet, arrow, or tar."""
    if member.is_tar:
        return "tar"
    if is_arrow(member):
        return "arrow"
    if member.head.startswith(b"PAR1\x15") or member.name.lower().endswith(".parquet"):
        return "parquet"
    if config.data_format != "auto":
        return "CSV" if config.data_format == "TSV" else config.data_format
    if _JSON_NAME.search(member.name):
        return "JSON"
    if _ARROW_NAME.search(member.name):
        return "arrow"
    beginning = text_file.beginning_of(member, config.encoding)
    is_table = _CSV_NAME.search(member.name)
    if not _JSON_START.match(beginning):
        return "CSV" if is_table else "text"
    is_json = _is_json(beginning, is_cut=len(member.head) == HEAD_BYTES)
    if is_table or _TEXT_NAME.search(member.name):
        kind, named = ("a table", "CSV") if is_table else ("plain text", "text")
        if is_json:
            raise InputError(f"{member.name} is named as {kind} but holds JSON. Pass --data_format JSON or {named}.")
        return named
    # Broken JSON must not pass for text where records are expected.
    expected = config.skip_bad_lines or config.chat or config.json_key != PrepareConfig.json_key
    return "JSON" if is_json or expected or f'"{config.json_key}"' in beginning else "text"


def _is_json(beginning: str, is_cut: bool) -> bool:
    """Whether it is JSON throughout, or most of its lines are objects."""
    lines = [line for line in re.split("[\r\n]", beginning) if line.strip()]
    if 2 * sum(bool(_OBJECT_LINE.fullmatch(line)) for line in lines) > len(lines) > 1:
        return True
    rest = beginning
    try:
        while (rest := rest.lstrip()).startswith(("{", "[")):
            rest = rest[json.JSONDecoder().raw_decode(rest)[1] :]
    except json.JSONDecodeError as error:
        return is_cut and (error.msg.startswith("Unterminated") or error.pos >= len(rest) - _CUT_CHARACTERS)
    except (ValueError, RecursionError):
        return True
    return not rest
