"""Images over HTTP and on the command line, as users send them."""

import base64
import socket
from urllib.parse import quote

import numpy as np
import pytest

from strata.main.tokenizer import Tokenizer
from strata.model.model import open_model
from tests.support.command_line import refusal, run_json, strata
from tests.support.gguf_bytes import fixture_path
from tests.support.pictures import FOLDER, MODEL, PICTURES, data_url, noise, recorded_chat, saved, write_tower
from tests.support.real_server import metrics, real_server, values
from tests.support.scripted_server import ask

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
GOLDEN = np.load(FOLDER / "golden.npz")
NUM_PROMPT = int(GOLDEN["num_prompt"])
FLAGS = "--kv=f32", "--max-context=1024", "--prefill=64", "--batch=2", "--image-min-tokens=8", "--image-max-tokens=64"
PARTS = {
    CHAT: lambda data: {"type": "image_url", "image_url": {"url": data_url(data)}},
    MESSAGES: lambda data: {"type": "image", "source": {"type": "base64", "data": base64.encodebytes(data).decode()}},
    RESPONSES: lambda data: {"type": "input_image", "image_url": data_url(data).rstrip("=")},
}


def body_of(path, messages, **fields):
    # The recorded picks are the best among the first 256 ids.
    fields |= {"temperature": 0, "logit_bias": [[token, False] for token in range(256, 272)]}
    return fields | (
        {"input": messages, "max_output_tokens": 12} if path == RESPONSES else {"messages": messages, "max_tokens": 12}
    )


def showing(path, *parts):
    return body_of(path, [{"role": "user", "content": list(parts)}])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """With two workers, and the tower beside the model."""
    folder = tmp_path_factory.mktemp("model")
    (folder / "model.gguf").symlink_to(MODEL)
    (folder / "mmproj-BF16.gguf").symlink_to(fixture_path("qwen4exp-vision/mmproj-BF16.gguf"))
    with real_server(folder / "model.gguf", "--local-workers=2", *FLAGS) as server:
        yield server


def test_all_three_apis_continue_as_transformers_does_and_encode_each_picture_once(server):
    before = values(metrics(server), "strata_encoded_images_total")[0]
    expected = Tokenizer(open_model(str(MODEL)).file.metadata).decode(GOLDEN["tokens"][NUM_PROMPT:].tolist())
    bodies = {path: body_of(path, recorded_chat(part)) for path, part in PARTS.items()}
    chat = ask(server.url + CHAT, bodies[CHAT] | {"logprobs": True})
    assert (chat["choices"][0]["message"]["content"], chat["usage"]["prompt_tokens"]) == (expected, NUM_PROMPT)
    logits = GOLDEN["logits"][NUM_PROMPT - 1 :]
    recorded = logits[range(12), GOLDEN["tokens"][NUM_PROMPT:]] - np.log(np.exp(logits).sum(1))
    np.testing.assert_allclose(
        [each["logprob"] for each in chat["choices"][0]["logprobs"]["content"]], recorded, atol=1e-3
    )

    message = ask(server.url + MESSAGES, bodies[MESSAGES])
    assert message["content"][0]["text"] == expected and message["usage"]["cache_read_input_tokens"] > 150
    assert ask(server.url + RESPONSES, bodies[RESPONSES])["output"][0]["content"][0]["text"] == expected
    for path, route in ((MESSAGES, "/count_tokens"), (RESPONSES, "/input_tokens")):
        assert ask(server.url + path + route, bodies[path])["input_tokens"] == NUM_PROMPT
    assert values(metrics(server), "strata_encoded_images_total") == [before + 3]
    assert ask(server.url + "/props")["modalities"]["vision"]


@pytest.mark.parametrize("path", PARTS)
def test_a_tool_can_show_a_picture(server, path):
    def reply(seed):
        part = PARTS[path](saved(noise(seed)))
        result = {
            CHAT: {"role": "tool", "tool_call_id": "c", "content": [part]},
            MESSAGES: {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": [part]}, part],
            },
            RESPONSES: {"type": "function_call_output", "call_id": "c", "output": [part]},
        }
        reply = ask(server.url + path, body_of(path, [{"role": "user", "content": "Look."}, result[path]]))
        return reply["output"][0]["content"] if path == RESPONSES else reply.get("choices") or reply["content"]

    assert reply(0) == reply(0) != reply(1)


def test_only_users_and_tools_show_pictures_and_a_typed_pad_is_text(server):
    part = PARTS[CHAT](PICTURES[2])
    turns = [{"role": role, "content": [part]} for role in ("system", "user", "assistant")]
    body = body_of(CHAT, [*turns, {"role": "user", "content": "<|image_pad|>"}])
    prompt = ask(server.url + "/apply-template", body)["prompt"]
    assert prompt.count("only users and tools") == 2 and prompt.count("<|image_pad|>") == 12 + 1
    assert ask(server.url + CHAT, body)["choices"]


def test_inline_data_may_be_written_in_any_usual_way(server):
    def prompt(url):
        return ask(server.url + "/apply-template", showing(CHAT, {"type": "image_url", "image_url": url}))["prompt"]

    text = base64.b64encode(PICTURES[2]).decode()
    for url in (text, f" DATA:image/jpeg;charset=utf-8; Base64, {text}\n", f"data:;base64,{quote(text, safe='')}"):
        assert prompt(url) == prompt(data_url(PICTURES[2]))


def test_no_url_is_fetched_and_no_path_opened(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, file = f"http://127.0.0.1:{listener.getsockname()[1]}/0.png", FOLDER / "0.png"
        for path, part in [
            *((CHAT, {"type": "image_url", "image_url": {"url": each}}) for each in (url, file.as_uri(), str(file))),
            (MESSAGES, {"type": "image", "source": {"type": "url", "url": url}}),
            (RESPONSES, {"type": "input_image", "file_id": "file-1"}),
        ]:
            assert "fetches no URL" in ask(server.url + path, showing(path, part), 400)["error"]["message"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("path", PARTS)
def test_bad_pictures_get_a_400_even_in_a_stream(server, path):
    good, dot = PICTURES[2], saved(noise(0, 1, 1))
    for pictures, words in [
        ([good, good[:-2000]], "Image 2 is broken"),
        ([b"%PDF-1.7"], "Image 1 is not a PNG"),
        ([dot] * 501, "the limit is 500"),
    ]:
        body = showing(path, *map(PARTS[path], pictures)) | {"stream": True}
        assert words in ask(server.url + path, body, 400)["error"]["message"]
    assert "too long" in ask(server.url + path, showing(path, *[PARTS[path](good)] * 90), 400)["error"]["message"]


def test_run_shows_the_pictures_that_it_is_given(tmp_path):
    flags = *FLAGS, "--local-workers=0", "-p", "?", "-n", 2, "--mmproj", write_tower(tmp_path / "tower.gguf")
    answer = run_json(MODEL, *flags, "--image", FOLDER / "0.png", "--image", FOLDER / "2.png")
    # Each has two markers beside its tokens, and the rest is the template's and the question's.
    assert answer["prompt_tokens"] == (2 * 7 + 2) + (3 * 4 + 2) + 20
    (tmp_path / "model.gguf").write_bytes(MODEL.read_bytes())
    (tmp_path / "tower.gguf").rename(tmp_path / "mmproj.gguf")
    (tmp_path / "mmproj-cut.gguf").write_bytes(b"half a download")
    found = strata("run", tmp_path / "model.gguf", *flags[:-2], "--image", FOLDER / "0.png")
    assert found.stderr.count("not reading images with mmproj-cut.gguf") == 1
    flags = *flags[:-1], tmp_path / "mmproj.gguf"
    assert "messages.json is not a PNG" in refusal("run", MODEL, *flags, "--image", FOLDER / "messages.json")
    assert "--mmproj FILE" in refusal("run", MODEL, "-p", "?", "--image", FOLDER / "0.png")
