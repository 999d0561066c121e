"""Small templates, each with the habits of a published family, and records to put through them."""

import json

from sennit.data.chat_template import ChatTemplate, TemplateSource
from sennit.data.render_worker import RecordRenderer

# It knows roles and contents, and nothing else.
PLAIN = """\
{% for m in messages %}[{{ m.role }}]{{ m.content }}<end>{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}"""

# It has a default system prompt, skips unknown roles, and encodes tools and arguments.
LIKE_QWEN = """\
{% if messages[0].role != 'system' %}[system]Help.<end>{% endif %}
{% for t in tools or [] %}[tool {{ t | tojson }}]{% endfor %}
{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}
[{{ m.role }}]{{ m.content }}{% for c in m.tool_calls %}
[call {{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}<end>{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}"""

# It shows only the last answer's reasoning, from a field or from tags.
LIKE_QWEN3 = """\
{% for m in messages %}{% set parts = m.content.split('</think>') %}
{% set why = m.reasoning_content or (parts[:-1] | first or '').replace('<think>', '') %}
[{{ m.role }}]{% if loop.last and m.role == 'assistant' %}<think>{{ why | trim }}</think>{% endif %}
{{ parts[-1] | trim }}<end>{% endfor %}
{% if add_generation_prompt %}[assistant]{% if enable_thinking is false %}<think></think>{% endif %}
{% endif %}"""

# It begins with BOS, trims, takes one call in place of a content, and encodes results.
LIKE_LLAMA = """\
{{ bos_token }}{% for m in messages %}[{{ m.role }}]{% if 'tool_calls' in m %}
{% if m.tool_calls | length != 1 %}{{ raise_exception('one call at a time') }}{% endif %}
{{ m.tool_calls[0].function | tojson }}{% elif m.role == 'tool' %}
{{ m.content | tojson }}{% else %}{{ m.content | trim }}{% endif %}<end>{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}"""

# The system prompt is in the last message, if that is the user's. Ids have nine characters.
LIKE_MISTRAL = """\
{% macro id(text) %}{{ text if text | length == 9 else raise_exception('bad id') }}{% endmacro %}
{% for t in tools or [] %}[tool {{ t.function.name }}]{% endfor %}
{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}
[ask]{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}
{{ m.content }}[/ask]{% elif m.role == 'tool' %}[{{ id(m.tool_call_id) }} {{ m.content }}]{% else %}
{% for c in m.tool_calls %}[{{ id(c.id) }} {{ c.function | tojson }}]{% else %}
{{ ' ' + m.content }}{% endfor %}{{ eos_token }}{% endif %}{% endfor %}"""

# It has no system role, and turns have to alternate.
LIKE_GEMMA = """\
{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}
{{ raise_exception('turns have to alternate') }}{% endif %}
[{{ loop.cycle('user', 'model') }}]{{ m.content | trim }}<end>{% endfor %}
{% if add_generation_prompt %}[model]{% endif %}"""

# It cuts reasoning from every answer, knows a call by its lack of content, and joins arguments.
LIKE_DEEPSEEK_V3 = """\
{% for m in messages %}[{{ m.role }}]{% if m.content is none %}{% for c in m.tool_calls %}
{{ '[call ' + c.function.name + ' ' + c.function.arguments + ']' }}{% endfor %}{% else %}
{{ m.content.split('</think>')[-1] }}{% endif %}<end>{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}"""

# The same, and its prompt opens the reasoning.
LIKE_R1 = LIKE_DEEPSEEK_V3 + "{{ '<think>\\n' if add_generation_prompt }}"

# Its prompt opens the reasoning too, but it keeps the last answer's.
LIKE_QWQ = LIKE_R1.replace("{{ m.content.split(", "{{ m.content if loop.last else m.content.split(")

FUNCTION = {"name": "tide", "parameters": {"properties": {"port": {"type": "string"}}}}
TOOL = {"type": "function", "function": FUNCTION}


def said(role, content, **others):
    return {"role": role, "content": content, **others}


def turns(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [said(role, text) for role, text in zip(roles, texts, strict=False)]


def call(arguments, **others):
    return {"type": "function", "function": {"name": "tide", "arguments": arguments}, **others}


def render(template, record):
    source = TemplateSource("t", {"default": template}, {"bos_token": "<s>", "eos_token": "</s>"})
    record = record if isinstance(record, dict) else {"messages": record}
    return RecordRenderer("t", ChatTemplate(source)).render(json.dumps(record).encode())


def texts(template, record):
    """Each text, with its answers between « and ». A list stands for a record's messages."""
    rendered = render(template, record)
    assert not rendered.fault
    shown = []
    for text, cuts in rendered.transcripts:
        pieces = [text[begin:end] for begin, end in zip([0, *cuts], cuts, strict=False)]
        shown.append("".join(piece + "«»"[i % 2] for i, piece in enumerate(pieces)))
    return shown
