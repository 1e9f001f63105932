import pytest
from miles_bundled_language.tool_calls import parse_tool_calls

from miles_core import ToolCall

SCHEMA = {"properties": {"n": {"type": "integer"}, "s": {"type": "string"}, "b": {"type": "boolean"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]


@pytest.mark.parametrize(
    ("text", "content", "arguments"),
    [
        ('So: <tool_call>\n{"name": "f", "arguments": {"s": "a\nb"}}\n</tool_call>', "So: ", [{"s": "a\nb"}]),
        ('<tool_call>{"name": "f", "arguments": "{\\"n\\": 2}"}', "", [{"n": 2}]),
        (
            "<tool_call>\n<function=f>\n<parameter=n>\n7\n</parameter>\n<parameter=s>\n007\n 1\n</parameter>\n"
            "<parameter=b>\nTrue\n</parameter>\n<parameter=other>\n5\n</parameter>\n</function>\n</tool_call>",
            "",
            [{"n": 7, "s": "007\n 1", "b": True, "other": "5"}],
        ),
        ('[TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}}, {"name": "f", "arguments": {}}]', "", [{"n": 1}, {}]),
        ('<|python_tag|>{"name": "f", "parameters": {"n": 3}}', "", [{"n": 3}]),
        ('{"name": "f", "parameters": {"n": 3}}', "", [{"n": 3}]),
        ('{"name": "Paris"}', '{"name": "Paris"}', []),
        ("42", "42", []),
    ],
)
def test_formats_of_tool_calls(text, content, arguments):
    assert parse_tool_calls(text, TOOLS) == (content, [ToolCall("f", each) for each in arguments])


@pytest.mark.parametrize(
    "body",
    [
        "{",
        "[1]",
        '{"name": "f", "arguments": [1]}',
        '{"name": "f", "arguments": {"n": NaN}}',
        '{"name": "\\ud800"}',
        "[" * 9999,
    ],
    ids=range(6),
)
def test_a_call_that_cannot_be_sent_on_is_a_value_error(body):
    with pytest.raises(ValueError):  # noqa: PT011
        parse_tool_calls(f"<tool_call>{body}</tool_call>", TOOLS)
