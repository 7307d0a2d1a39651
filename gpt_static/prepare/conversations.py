"""From records of `messages`, or of `prompt` and `completion`, to ids with a loss mask."""

import reprlib
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from gpt_static.config.prepare import PrepareConfig
from gpt_static.data.formats.dataset import Conversation
from gpt_static.errors import InputError
from gpt_static.prepare import json_records
from gpt_static.prepare.containers import files_in, open_file
from gpt_static.prepare.detection import format_of
from gpt_static.prepare.readers import RecordReader, Source
from gpt_static.tokenizer.chat.encoding import ChatEncoder, Request
from gpt_static.tokenizer.chat.turns import Messages

MAX_MESSAGES = 10_000
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_BATCH_CONVERSATIONS = 512
_BATCH_CHARACTERS = 1 << 21

_Placed = tuple[str, Request | InputError]


class ConversationReader(RecordReader):
    """Reads and encodes conversations, in order, and counts them."""

    def __init__(self, config: PrepareConfig, encoder: ChatEncoder) -> None:
        super().__init__(config)
        self.documents = self.tokens = self.trained_tokens = self.longest = 0
        self._encoder = encoder
        self._key = "messages" if config.json_key == PrepareConfig.json_key else config.json_key

    def read(self, sources: Iterable[Source]) -> Generator[Conversation, None, None]:
        requests = self._requests(sources)
        while batch := self._next_batch(requests):
            good = [request for _, request in batch if isinstance(request, Request)]
            encoded = self._encoder.encode(good, self._config.workers)
            for where, request in batch:
                if isinstance(result := next(encoded) if isinstance(request, Request) else request, InputError):
                    self._reject(where, result)
                    continue
                ids, trained = result
                self.documents += 1
                self.tokens += len(ids)
                self.trained_tokens += int(trained.sum())
                self.longest = max(self.longest, len(ids))
                yield Conversation(ids, trained)

    def _next_batch(self, requests: Iterator[_Placed]) -> list[_Placed]:
        """Never reads past --max_doc_num."""
        limit = self._config.max_doc_num
        room = _BATCH_CONVERSATIONS if limit is None else min(_BATCH_CONVERSATIONS, limit - self.documents)
        batch: list[_Placed] = []
        characters = 0
        while len(batch) < room and characters < _BATCH_CHARACTERS and (placed := next(requests, None)):
            batch.append(placed)
            characters += len(placed[1].line) if isinstance(placed[1], Request) else 0
        return batch

    def _requests(self, sources: Iterable[Source]) -> Iterator[_Placed]:
        for source in sources:
            with open_file(source.path) as file:
                for member in files_in(file):
                    if (data_format := format_of(member, self._config)) == "text":
                        raise InputError(f"{member.name} is plain text, but --chat reads JSON or tables. Leave it out.")
                    columns = self._key, "prompt", "completion", "tools"
                    for number, record, _ in self._records(member, data_format, *columns):
                        where = self._where(member, data_format, number)
                        try:
                            yield where, self._encoder.request(*_conversation(record, self._key))
                        except InputError as error:
                            yield where, error


def _conversation(record: Any, key: str) -> tuple[Messages, Any, list[int]]:
    """The messages, the tools, and the places of the messages to train on."""
    if isinstance(record, json_records.Unreadable):
        raise InputError(record.problem)
    if not isinstance(record, dict):
        raise InputError(f'this is JSON, but not an object. Write each conversation as {{"{key}": [...]}}')
    if json_records.is_too_deep(record, None):
        raise InputError(json_records.TOO_DEEP)
    if record.get(key) is not None:
        given, messages = 0, _messages(record, key)
    elif record.get("prompt") is not None and record.get("completion") is not None:
        prompt = _messages(record, "prompt", "user")
        given, messages = len(prompt), prompt + _messages(record, "completion", "assistant")
    else:
        present = [name for name, value in record.items() if value is not None]
        raise InputError(
            f"neither {key!r} nor 'prompt' and 'completion' among {str(present)[:200]}. "
            "Name the messages' key with --json_key"
        )
    if not isinstance(tools := record.get("tools") or None, list | None):
        raise InputError(f"'tools' is {_shown(tools)}, not a list. Fix it")
    trained = [
        place
        for place, message in enumerate(messages)
        if place >= max(given, 1) and message["role"] == "assistant" and message.get("weight") != 0
    ]
    if not trained:
        raise InputError("there is no answer of the assistant to train on. Add one, or remove the conversation")
    return messages, tools, trained


def _messages(record: dict[str, Any], key: str, role_of_text: str | None = None) -> Messages:
    value = record[key]
    if role_of_text and isinstance(value, str):
        return [{"role": role_of_text, "content": value}]
    if not isinstance(value, list):
        raise InputError(f"{key!r} is {_shown(value)}, not {'text or ' * bool(role_of_text)}a list of messages. Fix it")
    if len(value) > MAX_MESSAGES:
        raise InputError(f"{key!r} has over {MAX_MESSAGES:,} messages, which is the limit. Split the conversation")
    return [_message(message, f"message {number} of {key!r}") for number, message in enumerate(value, 1)]


def _message(message: Any, name: str) -> dict[str, Any]:
    if not isinstance(message, dict) or "role" not in message:
        raise InputError(f'{name} has no role. Write it as {{"role": "user", "content": "..."}}')
    role, content = message["role"], message.get("content")
    # Templates build special tokens from a role, so it cannot be free text.
    if not isinstance(role, str) or (role := role.strip().lower()) not in _ROLES:
        raise InputError(f"{name} has the role {_shown(message['role'])}. Use one of {', '.join(_ROLES)}")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    elif content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise InputError(f"the content of {name} is {_shown(content)}, not text. Fix it")
    # A table gives every message each key that any has.
    given = {key: value for key, value in message.items() if value is not None}
    # Templates differ in what they call it, so transformers offers it under both names.
    if found := [given[key] for key in ("reasoning_content", "thinking", "reasoning") if key in given]:
        given = {"thinking": found[0]} | given | {"reasoning_content": found[0]}
    return given | {"role": role, "content": content}


def _shown(value: Any) -> str:
    return "null" if value is None else reprlib.repr(value)[:40]
