"""Small chat templates, each with one habit of the real ones, and ways to write dialogues."""

import itertools

from tests import runs
from tests.data.reading import decode, reader, rows

_PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
_CALLS = (
    "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]"
    "{% endfor %}"
)
_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
_THOUGHT = "<think>{{ m.reasoning_content }}</think>"
_ANY_THOUGHT = "{% if m.reasoning_content %}" + _THOUGHT + "{% endif %}"
_LAST_USER = (
    "{% set ns = namespace(user=-1) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set ns.user = loop.index0 %}{% endif %}{% endfor %}"
)


def template(
    head="<|start|>{{ m.role }}\n",
    thought=_ANY_THOUGHT,
    content="{{ m.content }}",
    calls=_CALLS,
    end="<|end|>\n",
    prompt=_PROMPT,
    setup="",
):
    # An expression keeps Jinja from trimming a line break that follows a block.
    body = f"{head}{thought}{content}{calls}{{{{ '' }}}}{end}"
    return f"{setup}{_TOOLS}{{% for m in messages %}}{body}{{% endfor %}}{prompt}"


TEMPLATES = {
    "appends": template(),
    "trims": template(content="{{ m.content | trim }}"),
    "thinks in the last round": template(
        setup=_LAST_USER,
        thought="{% if m.role == 'assistant' and loop.index0 > ns.user %}"
        + _THOUGHT
        + "{% endif %}",
    ),
    "opens its reasoning in the prompt": template(
        thought="{% if m.role == 'assistant' and loop.last %}" + _THOUGHT + "{% endif %}",
        prompt=_PROMPT.replace("\n", "\n<think>"),
    ),
    "ends its last reply otherwise": template(
        end="{{ eos_token if loop.last and m.role == 'assistant' else '<|end|>' }}"
    ),
    "adds an EOS to a finished chat": template(
        prompt=_PROMPT.replace("{% endif %}", "{% else %}{{ eos_token }}{% endif %}")
    ),
    "always invites a reply": template(prompt="<|start|>assistant\n{{ '' }}"),
    "has two end tokens": template(end="<|end|>{{ eos_token }}"),
    "has no end token": template(end=""),
    "ends its prompt in a space": template(
        head="{{ m.role }}: ", prompt="{% if add_generation_prompt %}assistant: {% endif %}"
    ),
    "numbers its turns": template(
        head="{{ loop.index }}<|start|>{{ m.role }}\n",
        prompt=_PROMPT.replace("<|start|>", "{{ messages | length + 1 }}<|start|>"),
    ),
    "moves the system text": template(
        content="{% if m.role != 'system' %}"
        "{% if loop.last and m.role != 'assistant' and messages[0].role == 'system' %}"
        "{{ messages[0].content }}: {% endif %}{{ m.content }}{% endif %}"
    ),
    "forgets old turns": template(content="{{ m.content if loop.revindex < 24 }}"),
}


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def calling(name, arguments, **fields):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return assistant(None, tool_calls=[call], **fields)


def result(content):
    return {"role": "tool", "content": content}


def chat_reader(name="appends", **keys):
    return reader(**{"max_length": 10**6, "chat_template": TEMPLATES.get(name, name), **keys})


def runs_of(the_reader, path):
    """For each row, (ids, whether they are targets) of each stretch."""
    return [
        [
            ([token for token, _ in run], is_target)
            for is_target, run in itertools.groupby(zip(*row), lambda pair: pair[1])
        ]
        for row in rows(the_reader, path)
    ]


def shown(the_reader, path):
    """Each row, with its «targets» marked."""
    return [
        "".join(("«{}»" if mark else "{}").format(decode(the_reader, ids)) for ids, mark in row)
        for row in runs_of(the_reader, path)
    ]


def show(record, name="appends", **keys):
    record = {"messages": record} if isinstance(record, list) else record
    found = shown(chat_reader(name, **keys), runs.write_records("a.jsonl", [record]))
    return [row.replace("<|start|>", "").replace("\n", " ") for row in found]
