"""Rendering a conversation, and finding the assistant's turns in the text. A template is code: see sandbox.py."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from gpt_static.errors import InputError

Messages = list[dict[str, Any]]
Span = tuple[int, int]

_PROBE: Messages = [{"role": role, "content": f"Zq{place}x"} for place, role in enumerate(2 * ["user", "assistant"])]
_QUESTION, _ANSWER, _NEXT_QUESTION = (message["content"] for message in _PROBE[:3])


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches as a tokenizer does: the leftmost, and of those the longest."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class _GenerationTag(Extension):
    """Transformers' {% generation %} block, which here only shows its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    """Jinja's own lets a template set names such as `__html__`, which Python would call unchecked."""

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else super().__getattribute__(name)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


class Turns:
    """A template, and what a made-up conversation shows of its form.

    `special` are the tokens that messages cannot spell. Of `others`, which are matched whole too, those that the
    template frames turns with join them.
    """

    def __init__(
        self, template: str, variables: Mapping[str, Any], special: Sequence[str], others: Sequence[str]
    ) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        now = datetime.now()
        functions = {
            "raise_exception": _raise,
            "strftime_now": lambda format: now.strftime(format),
            # The classes themselves would offer their methods, such as `dict.clear`.
            "dict": lambda *pairs, **named: dict(*pairs, **named),
            "namespace": lambda *pairs, **named: _Namespace(*pairs, **named),
        }
        self._template = environment.from_string(template, {**variables, **functions, "documents": None})
        frame = self.render(_PROBE[:3])
        self.special = [*special, *(token for token in others if token.startswith(("<", "[")) and token in frame)]
        self._special = any_of(self.special)

        prompt = self.render(_PROBE[:1], prompting=True).partition(_QUESTION)[2]
        last, earlier = (self.render(_PROBE[:count]).partition(_QUESTION)[2] for count in (2, 4))
        if _ANSWER not in last or _NEXT_QUESTION not in earlier.partition(_ANSWER)[2]:
            raise InputError("it does not write each message's content. Loop over `messages`, and write `content`")
        after, between = last.partition(_ANSWER)[2], earlier.partition(_ANSWER)[2].partition(_NEXT_QUESTION)[0]
        end, earlier_end = self._special.search(after), self._special.search(between)
        if not end or not earlier_end or end[0] != earlier_end[0]:
            raise InputError(
                f"it must end each answer with one special token, at which generation stops, but ends the last with "
                f"{after[:80]!r}{f' and others with {between[:80]!r}' if end else ''}. Pass its markers to "
                "--add_special_tokens, or write {{ eos_token }} after each answer"
            )
        self.end, self._closing = end[0], after[end.end() :]
        shared = len(os.path.commonprefix([prompt, earlier]))  # noqa: RUF071
        shared = next((t.start() for t in self._special.finditer(prompt) if t.start() < shared < t.end()), shared)
        # What only the prompt has, such as the start of a reasoning block.
        self._cue = prompt[shared:]
        lead = earlier[shared:].partition(_ANSWER)[0]
        self.lead = lead if lead.isspace() else ""

    def render(self, messages: Messages, tools: Any = None, prompting: bool = False) -> str:
        return self._template.render(messages=messages, tools=tools, add_generation_prompt=prompting)

    def answers(self, text: str, messages: Messages, tools: Any = None) -> dict[int, Span]:
        """By message: from where generation would begin to past the end of the turn. `text` is that of `messages`."""
        render = partial(self.render, tools=tools)

        def prompt(before: Messages) -> str:
            return render(before, prompting=True).removesuffix(self._cue)

        places = [place for place, message in enumerate(messages) if place and message["role"] == "assistant"]
        if not places:
            return {}
        # Each turn is rendered after the opening messages alone, since whole prefixes would take quadratic time.
        head = messages[: places[0]]
        opening, spans = prompt(head), {}
        previous = at = end = 0
        for place in places:
            window = prompt(head + messages[previous:place]) if previous else opening
            step = window[len(opening) :] if previous else window
            if window.startswith(opening) and text.startswith(step, at):
                at += len(step)
            else:
                at = self._after(prompt(messages[:place]), text)
            start = at + len(self._cue) if text.startswith(self._cue, at) else at
            if start < end:
                raise _lost()
            end = self._end_of(text, start, partial(render, [*head, messages[place]]), opening)
            spans[place], previous = (start, end), place
        return spans

    def _after(self, prompt: str, text: str) -> int:
        """Where `prompt` ends in `text`. Some templates move a system message, or drop earlier reasoning."""
        if text.startswith(prompt):
            return len(prompt)
        wanted = list(self._special.finditer(prompt))
        found = list(islice(self._special.finditer(text), len(wanted)))
        if not wanted or [token[0] for token in wanted] != [token[0] for token in found]:
            raise _lost()
        if not text.startswith(tail := prompt[wanted[-1].end() :], found[-1].end()):
            raise _lost()
        return found[-1].end() + len(tail)

    def _end_of(self, text: str, start: int, render_alone: Callable[[], str], opening: str) -> int:
        tokens = self._special.finditer(text, start)
        if (first := next(tokens, None)) and first[0] == self.end:
            return first.end()
        # The turn has special tokens of its own, as a tool call may, and one of those may end it.
        answer = render_alone().removeprefix(opening).removeprefix(self._cue).removesuffix(self._closing)
        own = list(self._special.finditer(answer))
        if own and text.startswith(answer[: own[-1].end()], start):
            return start + own[-1].end()
        for token in islice(self._special.finditer(text, start), len(own)):
            if token[0] == self.end:
                return token.end()
        raise _lost()


def _lost() -> InputError:
    return InputError(
        "it writes this conversation's beginning in another way once more turns follow, so the assistant's part "
        "cannot be told. Change the conversation, or --chat_template"
    )
