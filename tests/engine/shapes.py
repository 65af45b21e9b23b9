"""The JSON in which vLLM answers."""

import time
import uuid

import orjson

from tests.engine.language import detokenize, ids_of


def error(status, message):
    return {"error": {"message": message, "type": "Error", "param": None, "code": status}}


def event(document):
    return b"data: %b\n\n" % orjson.dumps(document)


class Shapes:
    def __init__(self, body, prompt, reasoning_tokens):
        self._body, self._prompt, self._reasoning_tokens = body, prompt, reasoning_tokens
        self._chat, self._offsets = "messages" in body, {}
        kind = ("chat.completion" + ".chunk" * bool(body.get("stream"))) if self._chat else "text_completion"
        self.head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time())}
        self.head["model"] = body["model"]

    def opening(self, choices):
        delta = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        chunks = (self.head | {"choices": [{"index": index} | delta]} for index in range(choices * self._chat))
        return b"".join(event(chunk | {"prompt_token_ids": self._ids(self._prompt)}) for chunk in chunks)

    def chunk(self, index, speaker, tokens, text):
        first = speaker.count == len(tokens) // 4
        choice = {"index": index} | ({"delta": self._delta(speaker, text, first)} if self._chat else {"text": text})
        choice |= {"logprobs": self._logprobs(index, tokens), "finish_reason": speaker.finish}
        if speaker.finish or not self._chat:
            choice["stop_reason"] = speaker.stop_reason
        if not self._chat:
            choice["prompt_token_ids"] = self._ids(self._prompt) if first else None
        return event(self.head | {"choices": [choice | {"token_ids": self._ids(tokens)}], "kv_transfer_params": None})

    def closing(self, speakers):
        wanted = (self._body.get("stream_options") or {}).get("include_usage")
        return event(self.head | {"choices": [], "usage": self._usage(speakers)}) * bool(wanted) + b"data: [DONE]\n\n"

    def whole(self, speakers, texts, lent):
        choices = [
            {"index": index, "finish_reason": speaker.finish}
            | ({"message": {"role": "assistant", "content": text}} if self._chat else {"text": text})
            for index, (speaker, text) in enumerate(zip(speakers, texts, strict=True))
        ]
        rest = {"choices": choices, "usage": self._usage(speakers), "kv_transfer_params": lent}
        return orjson.dumps(self.head | rest)

    def _delta(self, speaker, text, first):
        if isinstance(choice := self._body.get("tool_choice"), dict):
            call = {"index": 0, "function": {"arguments": text}}
            if first:
                call |= {"id": uuid.uuid4().hex, "type": "function", "function": choice["function"] | call["function"]}
            return {"tool_calls": [call]}
        return {"reasoning" if speaker.count <= self._reasoning_tokens else "content": text}

    def _logprobs(self, index, tokens):
        wanted = self._body.get("logprobs")
        if wanted is None or wanted is False:
            return None
        texts = [detokenize(tokens[at : at + 4]) for at in range(0, len(tokens), 4)]
        if self._chat:
            return {"content": [{"token": text, "logprob": -0.5, "top_logprobs": []} for text in texts]}
        offsets = []
        for text in texts:
            offsets.append(self._offsets.get(index, 0))
            self._offsets[index] = offsets[-1] + len(text)
        return {"text_offset": offsets, "token_logprobs": [-0.5] * len(texts), "tokens": texts}

    def _ids(self, tokens):
        return ids_of(tokens) if self._body.get("return_token_ids") else None

    def _usage(self, speakers):
        prompt, answer = len(self._prompt) // 4, sum(speaker.count for speaker in speakers)
        return {"prompt_tokens": prompt, "total_tokens": prompt + answer, "completion_tokens": answer}
