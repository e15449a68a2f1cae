"""A server that treats a context as Ollama 0.24 does. A word counts as one token."""

import json

import httpx2

from tests.support.streams import delta, events
from toolwire import ChatToolwire

URL = "http://models.test/v1"
DEFAULT_CONTEXT = 4096


def line(done_reason=None, read=5, written=2, **message):
    end = (
        {"done_reason": done_reason, "prompt_eval_count": read, "eval_count": written} if done_reason else {}
    )
    return {
        "model": "m",
        "message": {"role": "assistant", "content": "", **message},
        "done": bool(end),
        **end,
    }


def call(name, arguments, call_id="call_1"):
    return line(tool_calls=[{"id": call_id, "function": {"index": 0, "name": name, "arguments": arguments}}])


def as_lines(lines):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in lines).encode()


def ndjson(content):
    return httpx2.Response(200, headers={"content-type": "application/x-ndjson"}, content=content)


class Ollama:
    """Answers with the number of tokens that it read, or with each of `replies` in turn.

    Attributes:
        loads: The size of the context, each time that the model was loaded.
    """

    def __init__(self, *replies, length=32768, modelfile=None, loaded=None, only_v1=False, reply_tokens=1):
        self.replies, self.length, self.modelfile = list(replies), length, modelfile
        self.only_v1, self.reply_tokens = only_v1, reply_tokens
        self.obeys_truncate, self.default, self.memory = True, DEFAULT_CONTEXT, length
        self.loads = [loaded] if loaded else []
        self.paths, self.bodies = [], []

    def model(self, **settings):
        client = httpx2.Client(transport=httpx2.MockTransport(self.answer))
        return ChatToolwire(
            **{"model": "m", "base_url": URL, "max_retries": 0, **settings}, http_client=client
        )

    def answer(self, request):
        self.paths.append(path := request.url.path)
        if path == "/v1/chat/completions":
            return self._compatible(self._kept(request))
        if self.only_v1 or not path.startswith("/api/"):
            return httpx2.Response(404, text="404 page not found")
        if path == "/api/ps":
            loaded = [{"name": "m:latest", "context_length": size} for size in self.loads[-1:]]
            return httpx2.Response(200, json={"models": loaded})
        if path == "/api/show":
            info = {"general.architecture": "a", "a.context_length": self.length}
            parameters = f"stop  x\nnum_ctx    {self.modelfile}" if self.modelfile else "stop  x"
            return httpx2.Response(200, json={"model_info": info, "parameters": parameters})
        return self._own(self._kept(request))

    def _kept(self, request):
        self.bodies.append(json.loads(request.content))
        return self.bodies[-1]

    def _load(self, asked=None):
        size = min(asked or self.modelfile or self.default, self.length)
        if self.loads[-1:] != [size]:
            self.loads.append(size)
        return size

    def _compatible(self, body):
        read = min(_tokens(body), self._load() - 50)
        usage = {"choices": [], "usage": {"prompt_tokens": read, "completion_tokens": 1}}
        chunks = [
            {**chunk, "system_fingerprint": "fp_ollama"}
            for chunk in (delta("stop", content=str(read)), usage)
        ]
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=events(chunks))

    def _own(self, body):
        if body["options"].get("num_ctx", 0) > self.memory:
            return httpx2.Response(500, json={"error": "model requires more system memory than is available"})
        size, read = self._load(body["options"].get("num_ctx")), _tokens(body)
        if read > size and body.get("truncate") is False and self.obeys_truncate:
            return httpx2.Response(400, json={"error": "the input length exceeds the context length"})
        if self.replies:
            reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
            return reply if isinstance(reply, httpx2.Response) else ndjson(as_lines(reply))
        read = min(read, size)
        written = min(self.reply_tokens, size - read, body["options"].get("num_predict", size))
        end = line("stop" if written == self.reply_tokens else "length", read, written)
        return ndjson(as_lines([line(content=str(read)), end]))


def _tokens(body):
    return sum(len((turn["content"] or "").split()) for turn in body["messages"])
