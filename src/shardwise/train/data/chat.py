"""Finds the assistant's answers in the text that a chat template renders.

Most templates have no `{% generation %}` markers, and rendering a conversation turn by turn fails on those that treat
the last turn differently. So the whole conversation is rendered again with a placeholder for an answer: the answer is
where the two renderings differ.
"""

import re
from bisect import bisect_left
from typing import Any

from shardwise.errors import ShardwiseError
from shardwise.train.data.examples import Conversation, Message
from shardwise.train.data.rows import Place, printable

PLAIN_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{{ (eos_token if message['role'] == 'assistant' and eos_token else '') + '\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)

_PLACEHOLDER = "\ue000answer\ue001"  # private-use characters
_PLACEHOLDER_MESSAGE = {"role": "assistant", "content": _PLACEHOLDER}
_LONGEST_MARKER = 64

Span = tuple[int, int]


class ChatFormat:
    def __init__(self, tokenizer: Any, place: Place) -> None:
        """`place` is the first conversation's, to be named if the template does not work at all."""
        self._tokenizer = tokenizer
        self.is_plain = not getattr(tokenizer, "chat_template", None)
        markers = {*map(str, tokenizer.added_tokens_decoder.values()), *tokenizer.all_special_tokens}
        longest_first = sorted((marker for marker in markers if marker.strip()), key=len, reverse=True)
        self._marker = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

        question: Message = {"role": "user", "content": "?"}
        prompt = self._render(place, [question], add_generation_prompt=True)
        opening, found, closing = self._render(place, [question, _PLACEHOLDER_MESSAGE]).partition(_PLACEHOLDER)
        if not found:
            raise self._answer_not_found(place)
        # What lies between the generation prompt and the answer is the model's to write: the space in "Assistant: Yes",
        # or a `<think>` block. But if the template has no generation prompt, the role's header lies there.
        gap = opening[len(prompt) :] if opening.startswith(prompt) else ""
        self._gap = gap if gap.isspace() or prompt != self._render(place, [question]) else ""
        self._prompt_end = prompt[-1:]
        marker = self._marker.search(closing)
        self._end_of_turn = closing[: marker.end()] if marker else closing.rstrip()

    def segments(self, conversation: Conversation) -> list[tuple[str, bool]]:
        """The rendered conversation in consecutive parts, each with whether it is to be learned."""
        text = self._render(conversation.place, conversation.messages, tools=conversation.tools)
        spans = self._verbatim_spans(conversation, text) or [
            self._differing_span(conversation, text, answer) for answer in conversation.answers
        ]
        segments, position = [], 0
        for span in spans:
            start, stop = self._whole_turn(text, span)
            start = max(start, position)
            segments += [(text[position:start], False), (text[start:stop], True)]
            position = stop
        rest = text[position:]
        if not self._end_of_turn and not rest.strip():
            # This template ends an answer with nothing, and a model must learn to stop.
            return [*segments, (self._tokenizer.eos_token or "", True)]
        return [*segments, (rest, False)]

    def prompt(self, conversation: Conversation) -> str:
        """The rendered conversation, up to where the assistant's next answer begins."""
        messages, tools = conversation.messages, conversation.tools
        return self._render(conversation.place, messages, tools=tools, add_generation_prompt=True)

    def _verbatim_spans(self, conversation: Conversation, text: str) -> list[Span] | None:
        """All answers from one more rendering, if the template copies them as they are or trimmed, as most do."""
        frames = self._render_without(conversation, set(conversation.answers)).split(_PLACEHOLDER)
        contents = [conversation.messages[answer]["content"] for answer in conversation.answers]
        if len(frames) != len(contents) + 1:
            return None
        for answers in (contents, [content.strip() for content in contents]):
            if text == "".join(frame + answer for frame, answer in zip(frames, [*answers, ""], strict=True)):
                spans, position = [], 0
                for frame, answer in zip(frames, answers, strict=False):
                    position += len(frame) + len(answer)
                    spans.append((position - len(answer), position))
                return spans
        return None

    def _differing_span(self, conversation: Conversation, text: str, answer: int) -> Span:
        """One answer that the template rewrites: it has tool calls, say, or reasoning that is taken out."""
        other = self._render_without(conversation, {answer})
        before, found, after = other.rpartition(_PLACEHOLDER)
        if not found:
            raise self._answer_not_found(conversation.place)
        start = _shared_length(before, text)
        return start, len(text) - _shared_length(after[::-1], text[start:][::-1])

    def _whole_turn(self, text: str, span: Span) -> Span:
        """`span` with the gap before it and the end-of-turn token after it, and never with part of a marker."""
        start, stop = span
        if (marker := self._marker_at(text, start)) and marker.start() < start:
            start = marker.start()
        lengths = range(len(self._gap), 0, -1)
        start -= next((n for n in lengths if text.endswith(self._prompt_end + self._gap[:n], 0, start)), 0)
        if text.startswith(self._end_of_turn, stop):
            stop += len(self._end_of_turn)
        elif marker := self._marker_at(text, stop):
            stop = marker.end()
        return start, stop

    def _marker_at(self, text: str, position: int) -> re.Match[str] | None:
        nearby = self._marker.finditer(text, max(0, position - _LONGEST_MARKER), position + _LONGEST_MARKER)
        return next((marker for marker in nearby if marker.start() <= position < marker.end()), None)

    def _render_without(self, conversation: Conversation, answers: set[int]) -> str:
        messages = [
            _PLACEHOLDER_MESSAGE if index in answers else message for index, message in enumerate(conversation.messages)
        ]
        return self._render(conversation.place, messages, tools=conversation.tools)

    def _render(self, place: Place, messages: list[Message], **options: Any) -> str:
        template = PLAIN_CHAT_TEMPLATE if self.is_plain else None
        try:
            return self._tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise place.error(
                f"the model's chat template refuses this conversation ({printable(error)}). "
                "Change its roles or their order to suit the template."
            ) from error

    @staticmethod
    def _answer_not_found(place: Place) -> ShardwiseError:
        return place.error(
            "the model's chat template leaves out the assistant's answer. Use rows with `prompt` and `completion`."
        )


def _shared_length(first: str, second: str) -> int:
    """How many characters the two have in common at their start."""
    shorter = min(len(first), len(second))
    return bisect_left(range(1, shorter + 1), True, key=lambda length: first[:length] != second[:length])
