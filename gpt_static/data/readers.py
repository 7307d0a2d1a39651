"""From input files to the text of each document."""

import io
import json
import os
import re
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from gpt_static.config.prepare import PrepareConfig
from gpt_static.data import text_file
from gpt_static.errors import InputError

_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
_TEXT_SUFFIXES = (".txt", ".text", ".md")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


@dataclass(frozen=True)
class Source:
    path: Path
    data_format: str


def find_sources(config: PrepareConfig) -> list[Source]:
    """Check every input before any is read, so that a typo in the last does not waste the work on the others."""
    paths = [Path(os.path.expanduser(name)) for name in config.input_path]
    for path in paths:
        if os.path.isdir(path):
            raise InputError(f"--input_path {path} is a folder. Name its files, as in {path / '*.jsonl'}.")
        if not os.path.isfile(path):
            problem = "is not a regular file. Save it to one" if os.path.exists(path) else "does not exist. Check it"
            raise InputError(f"--input_path {path} {problem}.")
    sources = [Source(path, _format_of(path, config)) for path in paths]
    formats = {source.data_format for source in sources}
    if config.json_key != PrepareConfig.json_key and "JSON" not in formats:
        raise InputError(
            "--json_key is for JSON Lines, but the input is plain text. Drop it, or pass --data_format JSON."
        )
    if config.doc_separator != PrepareConfig.doc_separator and "text" not in formats:
        raise InputError("--doc_separator is for plain text, but the input is JSON Lines. Drop it.")
    return sources


def _format_of(path: Path, config: PrepareConfig) -> str:
    if config.data_format != "auto":
        return config.data_format
    if path.suffix.lower() in _JSON_SUFFIXES:
        return "JSON"
    with closing(text_file.read_lines(path, config.encoding)) as lines:
        if not _JSON_START.match(next((line for line in lines if line.strip()), "")):
            return "text"
    if path.suffix.lower() in _TEXT_SUFFIXES:
        raise InputError(f"{path} is named as plain text but begins as JSON. Pass --data_format JSON or text.")
    return "JSON"


def read_documents(source: Source, config: PrepareConfig) -> Generator[str, None, None]:
    """Yield each document without the white space around it. Some may be empty."""
    with closing(text_file.read_lines(source.path, config.encoding)) as lines:
        if source.data_format == "JSON":
            texts = _json_texts(lines, source.path, config.json_key)
        elif config.doc_separator == "line":
            texts = (line for line in lines if line.strip())
        else:
            texts = _joined_lines(lines, source.path, end_at_blank=config.doc_separator == "blank")
        for text in texts:
            yield text.strip()


def _joined_lines(lines: Iterator[str], path: Path, end_at_blank: bool) -> Iterator[str]:
    document = io.StringIO()
    for number, line in enumerate(lines, 1):
        if not end_at_blank or line.strip():
            document.write(line)
        elif document.tell():
            yield document.getvalue()
            document = io.StringIO()
        if document.tell() > text_file.MAX_DOCUMENT_CHARACTERS:
            raise InputError(
                f"{path}, line {number}: one document is over {text_file.MAX_DOCUMENT_CHARACTERS:,} characters. "
                "Cut it up with --doc_separator line or blank."
            )
    if document.tell() or not end_at_blank:
        yield document.getvalue()


def _json_texts(lines: Iterator[str], path: Path, key: str) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield _json_text(line, key)
            except InputError as error:
                raise InputError(f"{path}, line {number}: {error}") from None


def _json_text(line: str, key: str) -> str:
    fix = "Each line must hold one JSON object; for plain text, pass --data_format text."
    if line.lstrip().startswith("["):
        fix = "A JSON array is not read: write one object a line, as `jq -c '.[]'` does."
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.pos + 1}). {fix}") from None
    except (ValueError, RecursionError):
        raise InputError("the JSON is nested too deeply, or holds too long a number. Fix or remove the line.") from None
    if not isinstance(record, dict):
        raise InputError(f"this is JSON, but not an object. {fix}")
    if key not in record:
        raise InputError(f"no key {key!r} among {str(list(record))[:200]}. Name the text's key with --json_key.")
    text = record[key]
    if not isinstance(text, str):
        raise InputError(f"{key!r} is {json.dumps(text)[:40]}, not a string. Fix the line, or change --json_key.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{text[error.start]!a} is half of a character (a lone surrogate). Remove it.") from None
    return text
