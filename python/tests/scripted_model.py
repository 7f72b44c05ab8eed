"""A model server that follows a script. It speaks Anthropic's and OpenAI's streams, and refuses what they would."""

import json
import threading
import traceback
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile

from anthropic import types
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from pydantic import TypeAdapter

EVENT = TypeAdapter(types.RawMessageStreamEvent)
BLOCK = TypeAdapter(types.TextBlockParam | types.ToolUseBlockParam | types.ToolResultBlockParam)


@dataclass
class Call:
    name: str
    #: Text is sent as it is.
    arguments: dict | str


def shell(command: str) -> Call:
    return Call("shell", {"command": command})


@dataclass
class Asked:
    body: dict
    key: str
    tools: list[str]
    calls: list[Call] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    #: What the user said, the task first.
    told: list[str] = field(default_factory=list)
    pictures: list[str] = field(default_factory=list)

    @property
    def commands(self) -> list[str]:
        return [call.arguments["command"] for call in self.calls if "command" in call.arguments]


def read_openai(body, headers) -> Asked:
    asked = Asked(body, headers.get("authorization", ""), [tool["function"]["name"] for tool in body["tools"]])
    waiting = []
    for message in body["messages"][1:]:
        content = message["content"]
        assert waiting == ([message["tool_call_id"]] if message["role"] == "tool" else [])
        waiting = [call["id"] for call in message.get("tool_calls", [])]
        for call in message.get("tool_calls", []):
            asked.calls.append(Call(call["function"]["name"], json.loads(call["function"]["arguments"])))
        if isinstance(content, list):
            asked.pictures += [part["image_url"]["url"].split(",")[1] for part in content]
        elif message["role"] != "assistant":
            (asked.outputs if message["role"] == "tool" else asked.told).append(content)
    assert body["messages"][-1]["role"] != "assistant"
    return asked


def read_anthropic(body, headers) -> Asked:
    assert headers["anthropic-version"] == "2023-06-01" and set(body) <= set(
        MessageCreateParamsStreaming.__annotations__
    )
    asked = Asked(body, headers.get("x-api-key", ""), [tool["name"] for tool in body["tools"]])
    roles, waiting = [message["role"] for message in body["messages"]], None
    assert roles == ["user"] + ["assistant", "user"] * (len(roles) // 2)
    for message in body["messages"]:
        for block in message["content"]:
            assert BLOCK.validate_python(block).keys() == block.keys() and block.get("tool_use_id") == waiting
            waiting = block.get("id")
            if block["type"] == "tool_use":
                asked.calls.append(Call(block["name"], block["input"]))
            elif block["type"] == "tool_result":
                asked.outputs.append(block["content"][0]["text"])
                asked.pictures += [part["source"]["data"] for part in block["content"][1:]]
            elif message["role"] == "user":
                asked.told.append(block["text"])
    blocks = [block for message in body["messages"] for block in message["content"]]
    # The next prompt won't have this one's picture.
    lasting = [*takewhile(lambda block: len(block.get("content", [])) < 2, blocks)]
    assert "cache_control" in body["system"][0] and "cache_control" in lasting[-1]
    return asked


def halves(call: Call) -> list[str]:
    text = call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments)
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def write_openai(text, calls):
    deltas = [{"role": "assistant", "content": text}]
    for index, call in enumerate(calls):
        start = {"index": index, "id": f"call_{index}", "type": "function", "function": {"name": call.name}}
        pieces = [start, *({"index": index, "function": {"arguments": half}} for half in halves(call))]
        deltas += [{"tool_calls": [piece]} for piece in pieces]
    yield from ({"choices": [{"delta": delta, "finish_reason": None}]} for delta in deltas)
    yield {"choices": [{"delta": {}, "finish_reason": "tool_calls" if calls else "stop"}]}
    yield {"choices": [], "usage": {"prompt_tokens": 1000, "completion_tokens": 10}}


def write_anthropic(text, calls):
    usage = {"input_tokens": 100, "cache_read_input_tokens": 900, "output_tokens": 1}
    message = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
    yield {"type": "message_start", "message": message}
    blocks = [({"type": "text", "text": ""}, [{"type": "text_delta", "text": text}])]
    for index, call in enumerate(calls):
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in halves(call)]
        blocks.append(({"type": "tool_use", "id": f"toolu_{index}", "name": call.name, "input": {}}, deltas))
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    stop = {"stop_reason": "tool_use" if calls else "end_turn"}
    yield {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 10}}
    yield {"type": "message_stop"}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        is_anthropic = self.path == "/v1/messages"
        try:
            assert is_anthropic or self.path == "/v1/chat/completions"
            asked = (read_anthropic if is_anthropic else read_openai)(body, self.headers)
            self.server.asked.append(asked)
            reply = self.server.script(asked)
            text, calls = (reply, []) if isinstance(reply, str) else ("", reply if isinstance(reply, list) else [reply])
            events = list((write_anthropic if is_anthropic else write_openai)(text, calls))
            for event in events if is_anthropic else []:
                EVENT.validate_python(event)
            status, answer = 200, "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        except Exception:
            self.server.failures.append(traceback.format_exc())
            status, answer = 400, "the script failed"
        self.send_response(status)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.wfile.write(answer.encode())

    def log_message(self, *_):
        pass


class ScriptedModel(ThreadingHTTPServer):
    """Its `script` takes an Asked, and gives a Call, several, or its last words."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.asked, self.failures = None, [], []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def follow(self, *replies):
        """Gives these in turn."""
        left = list(replies)
        self.script = lambda _: left.pop(0)

    def handle_error(self, *_):
        """Some tests kill the agent, or cancel its job, while it waits."""
