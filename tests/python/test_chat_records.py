"""Every part of a record reaches the text, in the form that its template takes, or is refused."""

import json
import re

import pytest

from chat_templates import (
    FUNCTION,
    LIKE_DEEPSEEK_V3,
    LIKE_GEMMA,
    LIKE_LLAMA,
    LIKE_MISTRAL,
    LIKE_QWEN,
    LIKE_QWEN3,
    LIKE_QWQ,
    LIKE_R1,
    PLAIN,
    TOOL,
    call,
    render,
    said,
    texts,
    turns,
)

SYSTEM = said("system", "Sys")
Q, A = turns("Q", "A")
PORT = {"port": "Oban"}
THOUGHT = "<think>\nWhy\n</think>\n\n"


def calling(*calls, **others):
    return said("assistant", None, tool_calls=list(calls), **others)


def shared(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [SYSTEM, *turns("Q1", "A1", "Q\n2", "A2")]},
        {"messages": json.dumps(turns("Q1", "A1", "Q\n2", "A2")), "system": "Sys"},
        {"messages": [SYSTEM, *turns("Q1", "A1", "Q\n2", "A2")], "system": "Sys", "tools": []},
        {"prompt": [SYSTEM, *turns("Q1")], "completion": turns("", "A1", "Q\n2", "A2")[1:]},
        {
            "conversations": shared(
                ("system", "Sys"), ("human", "Q1"), ("gpt", "A1"), ("human", "Q\n2"), ("gpt", "A2")
            ),
            "tools": "",
        },
        {"conversations": turns("Q1", "A1", "Q\n2", "A2"), "system": "Sys", "messages": None},
        {
            "conversations": shared(
                ("System", "Sys"), ("Human", "Q1"), ("GPT", "A1"), ("USER", "Q\n2"), ("Bot", "A2")
            )
        },
        {"system": "Sys", "history": [["Q1", "A1"]], "instruction": "Q", "input": 2}
        | {"output": "A2", "messages": None, "prompt": None, "completion": None},
        {"system": "Sys", "history": [["Q1", "A1"]], "instruction": "Q", "input": "2"}
        | {"output": "A2", "images": []},
    ],
)
def test_all_forms_give_one_text(record):
    assert texts(PLAIN, record) == [
        "[system]Sys<end>[user]Q1<end>[assistant]«A1<end>»[user]Q\n2<end>[assistant]«A2<end>»"
    ]
    assert not render(PLAIN, record).unused_fields


def with_call(message, result=None, **others):
    return {"messages": [Q, message, result or said("tool", '{"at": 6}'), A], **others}


@pytest.mark.parametrize(
    "record",
    [
        with_call(calling(call(PORT)), tools=[TOOL]),
        with_call(calling(call('{"port":"Oban"}', id="x")), tools=json.dumps([TOOL])),
        with_call(calling(call(PORT)), said("tool", {"at": 6}), tools=[json.dumps(TOOL)]),
        with_call(calling({"name": "tide", "arguments": PORT}), tools=[FUNCTION]),
        with_call(said("assistant", "", tool_calls=json.dumps([call(PORT)])), tools=TOOL),
        with_call(
            said("assistant", None, function_call={"name": "tide", "arguments": json.dumps(PORT)}),
            said("function", '{"at": 6}', name="tide"),
            functions=[FUNCTION | {"parameters": json.dumps(FUNCTION["parameters"])}],
        ),
        with_call(
            said("tool_call", json.dumps({"name": "tide", "arguments": PORT})),
            said("tool_response", '{"at": 6}'),
            tools=[TOOL],
        ),
        # A table that also had another tool was saved as JSON.
        with_call(
            calling(call(PORT | {"cape": None}), name=None),
            tools=[
                {"type": "function", "strict": None}
                | {
                    "function": json.loads(
                        json.dumps(FUNCTION).replace("}}", '}, "cape": null}', 1)
                    )
                }
            ],
        ),
        {
            "conversations": shared(
                ("human", "Q"),
                ("function_call", json.dumps({"name": "tide", "arguments": PORT})),
                ("observation", '{"at": 6}'),
                ("gpt", "A"),
            ),
            "tools": json.dumps([FUNCTION]),
        },
    ],
)
def test_all_forms_of_tools_and_calls_give_one_text(record):
    assert texts(LIKE_QWEN, record) == [
        (
            f"[system]Help.<end>[tool {json.dumps(TOOL)}][user]Q<end>"
            '[assistant]«[call tide {"port": "Oban"}]<end>»[tool]{"at": 6}<end>[assistant]«A<end>»'
        )
    ]


def test_nulls_that_are_values_stay():
    tool = {"name": "tide", "parameters": {"properties": {"port": {"default": None}}}}
    [text] = texts(LIKE_QWEN, {"messages": [Q, calling(call({"port": None}))], "tools": [tool]})
    assert '{"default": null}' in text
    assert '«[call tide {"port": null}]' in text


@pytest.mark.parametrize("arguments", [PORT, json.dumps(PORT)])
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (LIKE_LLAMA, '«{"name": "tide", "arguments": {"port": "Oban"}}<end>»[tool]{"at": 6}<end>'),
        (LIKE_DEEPSEEK_V3, '«[call tide {"port": "Oban"}]<end>»[tool]{"at": 6}<end>'),
        (LIKE_R1, '<think>\n«\n</think>\n\n[call tide {"port": "Oban"}]<end>»'),
        (LIKE_MISTRAL, '{"port": "Oban"}}]</s>»[call00001 {"at": 6}]« A</s>»'),
        (LIKE_QWEN.replace("arguments | tojson", "arguments"), '«[call tide {"port": "Oban"}]'),
    ],
    ids=["llama", "v3", "r1", "mistral", "printed"],
)
def test_each_template_gets_calls_and_results_as_it_takes_them(template, expected, arguments):
    record = with_call(calling(call(arguments, id="call_from_openai")), said("tool", {"at": 6}))
    assert expected in texts(template, record)[0]


def test_new_ids_keep_each_result_with_its_call():
    results = [said("tool", name, tool_call_id=name) for name in "ba"]
    [text] = texts(LIKE_MISTRAL, [Q, calling(call({}, id="a"), call({}, id="b")), *results, A])
    assert "[call00002 b][call00001 a]" in text


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (
            LIKE_QWEN,
            [said("developer", "Sys"), Q, A],
            ["[system]Sys<end>[user]Q<end>[assistant]«A<end>»"],
        ),
        (PLAIN, [said("developer", "Sys"), A], ["[system]Sys<end>[assistant]«A<end>»"]),
        (
            LIKE_QWEN,
            [said("assistant", "Hi"), Q, A],
            ["[system]Help.<end>[assistant]«Hi<end>»[user]Q<end>[assistant]«A<end>»"],
        ),
        (LIKE_GEMMA, [SYSTEM, Q, A], ["[user]Sys\n\nQ<end>[model]«A<end>»"]),
        (
            LIKE_MISTRAL,
            [SYSTEM, *turns("Q", "A", "R", "B")],
            ["[ask]Sys Q[/ask]« A</s>»", "[ask]Q[/ask] A</s>[ask]Sys R[/ask]« B</s>»"],
        ),
        (LIKE_LLAMA, turns("<s>Q ", " A<end>\n"), ["<s>[user]Q<end>[assistant]«A<end>»"]),
        (LIKE_MISTRAL, turns("Q", "A</s>"), ["[ask]Q[/ask]« A</s>»"]),
        (PLAIN, [Q, said("assistant", None, refusal="No")], ["[user]Q<end>[assistant]«No<end>»"]),
        (
            PLAIN + "{{ 'Well,' if add_generation_prompt }}",
            [Q, A],
            ["[user]Q<end>[assistant]Well,«A<end>»"],
        ),
    ],
    ids=range(9),
)
def test_each_answer_follows_the_prompt_that_the_model_is_given(template, messages, expected):
    assert texts(template, messages) == expected


@pytest.mark.parametrize(
    "answer",
    [
        said("assistant", THOUGHT + "A"),
        *(said("assistant", "A", **{name: "Why"}) for name in ("reasoning_content", "thinking")),
    ],
)
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (LIKE_R1, "<think>\n«Why\n</think>\n\nA<end>»"),
        (LIKE_QWQ, "<think>\n«Why\n</think>\n\nA<end>»"),
        (LIKE_DEEPSEEK_V3, "«<think>\nWhy\n</think>\n\nA<end>»"),
        (LIKE_QWEN3, "«<think>Why</think>A<end>»"),
        (LIKE_QWEN3.replace("is false", "is not true"), "«<think>Why</think>A<end>»"),
    ],
    ids=["r1", "qwq", "v3", "qwen3", "if asked"],
)
def test_reasoning_is_learnt_in_its_own_turn_and_no_other(template, expected, answer):
    first, second = texts(template, [Q, answer, Q, answer])
    assert first == "[user]Q<end>[assistant]" + expected
    assert second.endswith("A<end>" + first)
    assert second.count("Why") == 1


@pytest.mark.parametrize("template", [LIKE_R1, LIKE_QWQ], ids=["r1", "qwq"])
def test_an_answer_closes_the_reasoning_that_its_prompt_opens(template):
    start = "[user]Q<end>[assistant]<think>\n"
    assert texts(template, [Q, A]) == [start + "«\n</think>\n\nA<end>»"]
    assert texts(template, turns("Q", "Why</think>A")) == [start + "«Why</think>A<end>»"]


def test_variables_reach_the_template():
    record = {"messages": [Q, A], "chat_template_kwargs": {"enable_thinking": False, "mood": 1}}
    assert texts(LIKE_QWEN3, record) == ["[user]Q<end>[assistant]<think></think>«A<end>»"]
    assert render(LIKE_QWEN3, record).unused_fields == ["mood"]


@pytest.mark.parametrize(
    "flags",
    [
        {"weight": 0},
        {"loss_weight": 0.0},
        {"training": False},
        {"train": False},
        {"loss": False},
        {"masked": True},
        {"content": [{"type": "text", "value": "A", "train": False}]},
    ],
)
def test_a_flagged_answer_is_only_a_prompt(flags):
    messages = [Q | {"masked": True, "weight": 0}, A | flags, Q, A | {"masked": False, "weight": 1}]
    assert texts(PLAIN, messages) == [
        "[user]Q<end>[assistant]A<end>[user]Q<end>[assistant]«A<end>»"
    ]


def test_fields_without_a_meaning_are_listed():
    record = {"id": 1, "prompt": "Q", "messages": [Q | {"lang": "en", "tone": "dry"}, A, Q]}
    rendered = render(PLAIN.replace("<end>", "{{ m.tone }}<end>"), record)
    assert rendered.unused_fields == ["id", "prompt", "lang"]
    assert rendered.has_tail


def test_arguments_are_offered_as_an_object_before_a_string():
    template = LIKE_QWEN.replace(
        "c.function.arguments | tojson",
        "c.function.arguments if c.function.arguments is string else "
        "c.function.arguments | items | map('join', '=') | join",
    )
    assert "[call tide port=Oban]" in texts(template, [Q, calling(call(json.dumps(PORT)))])[0]


@pytest.mark.parametrize(
    ("words", "role", "written"),
    [
        ("tool['function']", "function", "tool"),
        ("m.role == 'tool' and 'function' in tool", "function", "tool"),
        ("m.role == 'function'", "function", "function"),
        ("m['role'] in ['system', 'developer']", "developer", "developer"),
        ("", "ipython", "tool"),
    ],
)
def test_a_rare_role_stays_only_under_a_template_that_names_it(words, role, written):
    template = f"{{% if false and ({words or 0}) %}}{{% endif %}}{PLAIN}"
    assert texts(template, [said(role, "R"), A])[0].startswith(f"[{written}]R")


def test_calls_in_messages_of_their_own_are_one_answer():
    calls = [said("tool_call", {"name": name}) for name in "ab"]
    assert texts(LIKE_QWEN, [Q, A, *calls])[0].endswith("«A[call a {}][call b {}]<end>»")


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (None, "null"),
        (True, "true"),
        ([{"type": "text", "text": "Six"}], "Six"),
        ([{"type": "text", "text": "Six", "p": 3}], '[{"type": "text", "text": "Six", "p": 3}]'),
    ],
)
def test_all_of_a_result_reaches_the_text(result, text):
    [whole] = texts(LIKE_QWEN, with_call(calling(call(PORT)), said("tool", result)))
    assert f"[tool]{text}<end>" in whole


@pytest.mark.parametrize(
    ("record", "unused"),
    [
        ({"instruction": "Q", "input": float("nan"), "output": 4}, []),
        ({"prompt": "Q", "completion": 4, "label": 1}, ["label"]),
        ({"messages": turns([{"type": "text", "text": "Q", "p": 3}], 4)}, ["content[].p"]),
        (
            {"messages": turns("Q", "4"), "chosen": turns("Q", "4"), "rejected": turns("Q", "5")},
            ["chosen", "rejected"],
        ),
    ],
)
def test_what_tables_do_to_a_record_is_taken(record, unused):
    assert texts(PLAIN, record) == ["[user]Q<end>[assistant]«4<end>»"]
    assert render(PLAIN, record).unused_fields == unused


ONLY_STRINGS = (
    "{% for m in messages if m.content is none %}{{ raise_exception('no text') }}{% endfor %}"
)
HALF = [{"type": "text", "text": "A", "weight": 0}, {"type": "text", "text": "B"}]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"question": "Q"}, "needs a value for 'messages'.*it has 'question'"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "set data.format to preference"),
        ({"conversations": [Q, A, Q], "chosen": A, "rejected": A}, "has 'chosen', 'rejected'"),
        ([Q | {"images": ["a.png"]}, A], "message 1 of 'messages' has 'images'"),
        ({"prompt": [Q, A], "completion": [A]}, "a prefill"),
        ({"instruction": None, "input": None, "output": "A"}, "'instruction' is empty"),
        ({"instruction": "Q", "output": ""}, "'output' is empty"),
        ({"instruction": "Q", "output": float("nan")}, "'output' is empty"),
        ({"instruction": "Q", "output": "A", "history": [["Q", " "]]}, "'history' is empty"),
        ({"prompt": "Q", "completion": ""}, "'completion' is an answer with no text"),
        *((turns("Q", each), "with no text") for each in ("", [], " \n", "<think></think>")),
        (turns("Q", "<end>"), "an answer is only <end>"),
        ([Q, said("function_call", "[]")], "message 2 of 'messages' is an answer with no text"),
        ([Q, said("assistant", "", toolCalls=[call({})])], "no text.*it has 'toolCalls'"),
        ([{"role": "user", "text": "Q"}, A], "has no 'content' .it has 'text'"),
        (with_call(calling(call({})), {"role": "tool", "result": 6}), "it has 'result'"),
        ([Q, A | {"weight": 0}, said("tool_call", {"name": "tide"})], "flagged unlike"),
        *(
            ({"prompt": "Q", "completion": "A", name: value}, f"'{name}' is false")
            for name in ("label", "kto_tag")
            for value in (0, 0.0, "0", "false", "False")
        ),
        ([Q, calling(call('{"port": "Ob'))], "call of 'tide' is a string, but not one of JSON"),
        ([Q, calling(call(str(PORT)))], "but not one of JSON"),
        ([Q, calling(call(json.dumps(json.dumps(PORT))))], "encoded as JSON twice"),
        ([Q, calling({"name": "tide", "arguments": {}, "port": 1})], "has 'port' beside"),
        ({"text": "A"}, "sennit prepare"),
        ({"prompt": None, "completion": "A"}, "'prompt' is null"),
        ({"prompt": "Q", "completion": "A", "label": False}, "'label' is false"),
        ({"instruction": "Q", "output": [4]}, "'output' is not a string"),
        ({"instruction": "Q", "output": "A", "history": ["Q"]}, "not a list of pairs"),
        ({"instruction": "Q", "output": "A", "images": ["a.png"]}, "has 'images'"),
        ({"messages": [Q, A], "input_ids": [1]}, "tokenized already"),
        ({"messages": [Q, A], "completion": "A"}, "both 'messages' and 'completion'"),
        ({"messages": [SYSTEM, Q, A], "system": "Other"}, "another system message"),
        ({"messages": [Q, A], "tools": "tide"}, "'tools' is a string, but not one of JSON"),
        ({"messages": [Q, A], "tools": [1]}, "'tools' is not a list of objects"),
        ({"messages": [Q, A], "chat_template_kwargs": {"tools": 1}}, "object without"),
        ({"messages": 7}, "'messages' is not a list"),
        (with_call(calling(call({}), call({})), parallel_tool_calls=False), "several calls"),
        ([Q], "no message of the assistant"),
        ([Q, A | {"masked": True}], "no message of the assistant"),
        ([{"content": "A"}], "message 1 of 'messages' has no role"),
        ([said("narrator", "Q"), A], "the role 'narrator'"),
        (turns("Q", None), "message 2 .* has no 'content'"),
        (turns([{"type": "image"}], "A"), "not text"),
        (turns("Q", "\ud83d"), "surrogate"),
        ([Q, A | {"loss_weight": 0.5}], "loss_weight that is neither 0 nor 1"),
        ([Q | {"training": True}, A], "flagged to count in the loss, but is not the assistant's"),
        ([Q, A | {"train_detail": [{"train": False}]}], "count in part"),
        (turns("Q", HALF), "count in part"),
        ([Q | {"tool_calls": [call({})]}, A], "is not the assistant's"),
        ([Q, calling({"function": {}})], "without a function's name"),
        ([Q, calling(call([1]))], "is not an object"),
        ([Q, calling({"name": "tide", "parameters": PORT})], "has 'parameters' in place of"),
        ([Q, A] * 2049, "4098 messages, and the most is 4096"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused(record, cause):
    assert re.search(cause, render(LIKE_QWEN, record).fault)


@pytest.mark.parametrize(
    ("template", "record", "cause"),
    [
        (PLAIN, [said("user", "tide Oban"), calling(call(PORT))], "render the tool call 'tide'"),
        (PLAIN, {"messages": [Q, A], "tools": [TOOL]}, "render the tool 'tide'"),
        (PLAIN, [Q, A | {"reasoning": "Why"}], "render the reasoning 'Why'"),
        (PLAIN, [Q | {"name": "Mate"}, A], "render the speaker's 'name' 'Mate'"),
        (PLAIN.replace("m.content", "m.content[:9]"), turns("Q" * 10, "A"), "user message 'QQ"),
        (PLAIN.replace("messages", "messages[-2:]"), [Q, Q, Q, A], "the user message 'Q'"),
        (LIKE_QWEN.replace(", 'tool'", ""), with_call(A, said("tool", "A")), "tool message 'A'"),
        (LIKE_QWEN.replace("c.function.arguments", "0"), [Q, calling(call(PORT))], "arguments"),
        (LIKE_GEMMA, with_call(calling(call(PORT))), "does not render tool calls"),
        (ONLY_STRINGS + LIKE_LLAMA, [Q, calling(call(PORT), call(PORT))], "one call at a time"),
        (LIKE_LLAMA, [Q, A | {"tool_calls": [call(PORT)]}], "render the assistant message 'A'"),
        (LIKE_LLAMA, [Q, calling(call(PORT), call(PORT))], "rejects .*: one call at a time"),
        (LIKE_GEMMA, [SYSTEM, A], "rejects .*: turns have to alternate"),
        (LIKE_R1, turns("a</think>b", "A"), "render the text 'a'"),
        (LIKE_R1.replace("<think>", "</think>"), turns("Q", THOUGHT + "A"), "reasoning 'Why'"),
        ("{{ messages.__class__.__mro__ }}", [Q, A], "unsafe"),
    ],
    ids=range(16),
)
def test_what_a_template_drops_is_refused(template, record, cause):
    assert re.search(cause, render(template, record).fault)
