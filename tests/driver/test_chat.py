"""Chat histories as clients record them."""

from pathlib import Path

import pytest

from tokenshard import InvalidRequestError
from tokenshard.api.prompts import as_document
from tokenshard.text import chat
from tokenshard.text.rendering import Renderer
from tokenshard.text.tokenizer import Tokenizer


def each_message(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def with_calls(arguments):
    call = "{{ c.function.name }}({{ " + arguments + " }})"
    calls = (
        "{% if 'tool_calls' in m %}={% for c in m.tool_calls %}" + call + "{% endfor %}{% endif %}"
    )
    return each_message("[{{ m.role + ':' + m.content }}" + calls + "]")


TURN = "[{{ m.role }}:{{ m.content | trim }}]"
ANY_ROLE = each_message(TURN)
KNOWN_ROLES = each_message(
    "{% if m.role in ['system', 'user', 'assistant'] %}" + TURN + "{% endif %}"
)
FIRST_SYSTEM = each_message("{% if m.role != 'system' or loop.first %}" + TURN + "{% endif %}")
TWO_SIDES = each_message("{{ 'Q' if m.role == 'user' else 'A' }}{{ m.content }}")
DEVELOPER = each_message("{% if m.role in ['developer', 'ipython'] %}" + TURN + "{% endif %}")
TOOLS = each_message("{% if m.role == 'tool' %}" + TURN + "{% endif %}")
ANY_CASE = each_message("{% if m.role | lower == 'user' %}Q{{ m.content }}{% endif %}")
NAMES = each_message("[{{ m.name }}:{{ m.content }}]")
FIRST_NOTES = "{{ messages[0].context | join }}" + ANY_ROLE
LAST_REASONING = each_message(
    "{% if loop.last %}{{ m.reasoning_content }}{% endif %}[{{ m.content.split('</think>')[-1] }}]"
)
CALLS_AS_JSON = with_calls("c.function.arguments | tojson")
CALLS_AS_TEXT = [with_calls("c.function.arguments"), with_calls("'' + c.function.arguments")]


def says(role, content="Hi", **fields):
    return {"role": role, "content": content, **fields}


def calls(arguments, content=None):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": arguments}}
    return says("assistant", content, tool_calls=[call])


@pytest.fixture(scope="module")
def render(checkpoint):
    tokenizer = Tokenizer(Path(checkpoint))

    def render(template, prompt):
        return Renderer(tokenizer.with_chat_template(template, {})).render(prompt).text

    return render


DUMPED = {
    "refusal": None,
    "annotations": [],
    "audio": None,
    "function_call": None,
    "tool_calls": [],
}
PARTS = [{"type": "text", "text": "a"}, {"type": "refusal", "refusal": "b"}]
ADDED = '[assistant:=add({"a": "é"})]'


@pytest.mark.parametrize(
    ("template", "messages", "text"),
    [
        (KNOWN_ROLES, [says("developer")], "[system:Hi]"),
        (DEVELOPER, [says("developer"), says("ipython")], "[developer:Hi][ipython:Hi]"),
        (ANY_ROLE, [says("user", "{'")], "[user:{']"),
        *(
            (ANY_ROLE, [says(role)], f"[{role}:Hi]")
            for role in ("narrator", "human", "User", "ipython", "observation", "function")
        ),
        (ANY_CASE, [says("User")], "QHi"),
        (TWO_SIDES, [says("user"), says("gpt")], "QHiAHi"),
        (ANY_ROLE, [says("assistant", None, refusal="No")], "[assistant:No]"),
        (ANY_ROLE, [says("assistant", PARTS)], "[assistant:a\nb]"),
        (ANY_ROLE, [says("user", id="m1", weight=0, name="")], "[user:Hi]"),
        (ANY_ROLE, [says("tool", "5", name="add", tool_call_id="c1")], "[tool:5]"),
        (TOOLS, [says("function", "5", name="add")], "[tool:5]"),
        (NAMES, [says("user", name="Ann")], "[Ann:Hi]"),
        (NAMES, [says("user", name="Ann"), says("user", name="Bo")], "[Ann:Hi][Bo:Hi]"),
        (
            ANY_ROLE,
            [says("user", name="Ann"), says("assistant", name="Al"), says("user", name="Bo")],
            "[user:Ann: Hi][assistant:Hi][user:Bo: Hi]",
        ),
        (ANY_ROLE, [says("assistant", prefix=False, sender="Triage Agent")], "[assistant:Hi]"),
        (FIRST_NOTES, [says("user", context=["a", "b"])], "ab[user:Hi]"),
        (CALLS_AS_JSON, [says("assistant", **DUMPED)], "[assistant:Hi]"),
        (CALLS_AS_JSON, [calls('{"a":"\\u00e9"}')], ADDED),
        (CALLS_AS_JSON, [calls({"a": "é"})], ADDED),
        (CALLS_AS_JSON, [calls("")], "[assistant:=add({})]"),
        (
            CALLS_AS_JSON,
            [{"role": "assistant", "function_call": {"name": "add", "arguments": '{"a": "é"}'}}],
            ADDED,
        ),
        *((t, [calls(a)], ADDED) for t in CALLS_AS_TEXT for a in ('{"a": "é"}', {"a": "é"})),
        (
            LAST_REASONING,
            [says("assistant", "x</think>a", reasoning="y"), says("assistant", reasoning="z")],
            "[a]z[Hi]",
        ),
    ],
)
def test_a_history_reaches_the_model(render, template, messages, text):
    assert render(template, messages) == text


@pytest.mark.parametrize(
    ("template", "message", "cause"),
    [
        *(
            (template, says(role), "did you mean 'user'")
            for template in (KNOWN_ROLES, TWO_SIDES)
            for role in ("User", " user.", "human")
        ),
        (KNOWN_ROLES, says("usr"), r"content of messages\[1\], whose role is 'usr'"),
        (KNOWN_ROLES, says("tool"), "whose role is 'tool'"),  # though the first says the same
        (TWO_SIDES, says("narrator"), "the role 'narrator'"),
        (FIRST_SYSTEM, says("developer"), r"content of messages\[1\]"),
        (ANY_ROLE, says("user", image="cat.png"), "the field 'image'"),
        (ANY_ROLE, says("assistant", toolCalls=[{"name": "add"}]), "the field 'toolCalls'"),
        (ANY_ROLE, {"role": "assistant", "value": "Hi"}, "the field 'value'"),
        (ANY_ROLE, says("assistant", audio={"id": "a"}), "the field 'audio'"),
        (ANY_ROLE, {"role": "assistant", "contents": "Hi"}, "the field 'contents'"),
        (ANY_ROLE, says("user", context="Paris"), r"the field 'context' of messages\[1\]"),
        (ANY_ROLE, says("assistant", answer=4), "the field 'answer'"),
        (FIRST_NOTES, says("user", context=["a"]), "the field 'context'"),
        (ANY_ROLE, says("user", [PARTS[0] | {"image_url": "cat.png"}]), "has 'image_url'"),
        (ANY_ROLE, says("user", prefix=True), "only a last assistant message"),
        (ANY_ROLE, says("assistant", prefix="Dear"), "must be true or false"),
        (ANY_ROLE, calls('{"a": 1}'), r"messages\[1\].tool_calls\[0\]"),
        (ANY_ROLE, calls("{}"), r"messages\[1\].tool_calls\[0\]"),
        (ANY_ROLE, says("user", None), "needs a role and text content"),
        (ANY_ROLE, says("user", [{"type": "image_url"}]), "'image_url'"),
        (CALLS_AS_JSON, calls('{"a": '), "not valid JSON"),
        (CALLS_AS_JSON, calls("[1]"), "must be a JSON object"),
        (CALLS_AS_JSON, says("assistant", tool_calls=[{"id": "c"}]), "a function with a name"),
    ],
)
def test_what_would_be_lost_is_refused_by_name(render, template, message, cause):
    with pytest.raises(InvalidRequestError, match=cause) as caught:
        render(template, [says("user"), message])
    assert caught.value.param == "messages"


@pytest.mark.parametrize("field", ["name", "reasoning_content", "language"])
def test_a_remark_that_the_template_has_no_place_for_passes_with_one_warning(render, field, caplog):
    chat._warn_once.cache_clear()
    for count in 1, 2:
        messages = [says("assistant", **{field: "x"})] * count
        assert render(ANY_ROLE, messages) == "[assistant:Hi]" * count
    (warning,) = caplog.messages
    assert warning.endswith(f"fields of a message: '{field}'")


@pytest.mark.parametrize(
    ("chat", "opens_turn"),
    [
        ([says("user"), says("assistant")], False),
        ({"messages": [says("assistant")], "add_generation_prompt": None}, False),
        ({"messages": [says("assistant")], "add_generation_prompt": True}, True),
        ({"messages": [says("user")]}, True),
    ],
)
def test_a_finished_chat_read_as_a_document_opens_no_turn(render, chat, opens_turn):
    template = ANY_ROLE + "{% if add_generation_prompt %}[assistant:{% endif %}"
    assert render(template, as_document(chat)).endswith(":") == opens_turn


@pytest.mark.parametrize("mark", [{"prefix": True}, {"partial": True}, {"prefix": 1.0}])
def test_a_reply_that_is_marked_as_begun_is_continued(render, mark):
    template = ANY_ROLE + "{% if add_generation_prompt %}[assistant:{% endif %}"
    messages = [says("user"), says("assistant", "Dear", **mark)]
    for prompt in messages, as_document(messages):
        assert render(template, prompt) == "[user:Hi][assistant:Dear"
    with pytest.raises(InvalidRequestError, match="only a last assistant message"):
        render(template, [*messages, says("assistant")])


def test_a_finished_chat_keeps_its_last_reasoning_or_is_refused(render):
    apart, inline = says("assistant", reasoning="So"), says("assistant", "<think>So</think>Hi")
    assert render(LAST_REASONING, as_document([inline, apart])) == "[Hi]So[Hi]"
    assert "<think>So" in render(ANY_ROLE, as_document([inline]))
    assert render(LAST_REASONING, as_document([says("assistant", "<think> </think>Hi")])) == "[Hi]"
    for template, last in (ANY_ROLE, apart), (LAST_REASONING, inline):
        with pytest.raises(InvalidRequestError, match=r"leave out the reasoning of messages\[1\]"):
            render(template, as_document([says("user"), last]))


THINKS = ANY_ROLE + "{% if add_generation_prompt %}{{ opening }}{% endif %}{# <think> #}"


@pytest.mark.parametrize(
    ("opening", "may_reason", "is_open"),
    [("", True, False), ("<think>\n", True, True), ("<think></think>", False, False)],
)
def test_a_rendered_chat_has_its_ids_and_its_replys_form(checkpoint, opening, may_reason, is_open):
    tokenizer = Tokenizer(Path(checkpoint)).with_chat_template(THINKS, {"opening": opening})
    renderer, tools = Renderer(tokenizer), [{"type": "function", "function": {"name": "add"}}]
    prompt = renderer.render({"messages": [says("user")], "tools": tools, "cache_salt": "s"})
    form = prompt.reply_form
    assert tokenizer.decode(prompt.token_ids) == prompt.text and prompt.cache_salt == "s"
    assert (form.reasoning is not None, form.starts_in_reasoning) == (may_reason, is_open)
    assert form.calls.opener == "<tool_call>" and [*form.tools] == ["add"]
    as_text = renderer.render(prompt.text)
    assert as_text.token_ids == prompt.token_ids and not as_text.reply_form.markers
