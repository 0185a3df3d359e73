"""The rule that a reply is learned after the context that it has at inference."""

import pytest
from allennlp.common.checks import ConfigurationError
from allennlp.predictors import Predictor
from hypothesis import given, settings
from hypothesis import strategies as st

from allennlp_finetune import TransformerLanguageModelPredictor
from allennlp_finetune.data.errors import DataError
from allennlp_finetune.tasks.lm import predictor as predictor_module
from tests import runs, tiny
from tests.data.chats import (
    TEMPLATES,
    assistant,
    calling,
    chat_reader,
    result,
    runs_of,
    show,
    template,
    user,
)
from tests.data.reading import decode, rows, targets

TWO_TURNS = [user("a"), assistant("7"), user("b"), assistant("8")]
TEXT = st.lists(st.sampled_from([*tiny.WORDS[:5], " ", "\n", '"', "é", "<|end|>"]), max_size=5)
TEXT = TEXT.map("".join)
REPLY = st.builds(assistant, TEXT, reasoning_content=TEXT, weight=st.sampled_from([1, 1, 1, 0]))
CALL = st.builds(calling, st.just("boil"), st.dictionaries(TEXT, TEXT | st.integers(), max_size=2))
ROUND = st.tuples(st.builds(user, TEXT), REPLY) | st.tuples(
    st.builds(user, TEXT), CALL, st.builds(result, TEXT), REPLY
)
DIALOGUES = st.builds(
    lambda system, rounds: [
        *system,
        *(m for one in rounds for m in one),
        user("a"),
        assistant("b"),
    ],
    st.sampled_from([[], [{"role": "system", "content": "red"}]]),
    st.lists(ROUND, max_size=3) | st.lists(ROUND, min_size=10, max_size=20),
)


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_replys_context_is_the_predictors_prompt(name, monkeypatch):
    the_reader = chat_reader(name)
    predictor = TransformerLanguageModelPredictor(tiny.language_model("gpt2"), the_reader)
    monkeypatch.setattr(
        predictor_module, "generate", lambda _, prompts, __, ends: [(p, ends) for p in prompts]
    )

    @settings(max_examples=6)
    @given(DIALOGUES)
    def check(messages):
        path = runs.write_records("a.jsonl", [{"messages": messages}])
        found = [
            ([token for ids, _ in row[:index] for token in ids], row[index][0])
            for row in runs_of(the_reader, path)
            for index in range(len(row))
            if row[index][1]
        ]
        replies = [
            i for i, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight", 1)
        ]
        assert len(found) == len(replies)
        for index, (context, learned) in zip(replies, found):
            prompt, ends = predictor.predict(messages=messages[:index])
            assert context == prompt
            assert [token in ends for token in learned[:-2]] == [False] * len(learned[:-2])
            assert learned[-1] in ends
            for text in (messages[index]["content"], messages[index].get("reasoning_content")):
                assert (text or "").strip() in decode(the_reader, learned)
            earlier = [{**m, "content": m["content"] or ""} for m in messages[:index]]
            by_transformers = the_reader.tokenizer.apply_chat_template(
                earlier, add_generation_prompt=True, tokenize=False
            )
            assert decode(the_reader, context) == by_transformers
            if "<|end|>" not in str(earlier):
                assert context == the_reader.tokenizer.encode(by_transformers)

    check()


@pytest.mark.parametrize(
    "name, expected",
    [
        ("appends", ["user a<|end|> assistant «7<|end|>» user b<|end|> assistant «8<|end|>» "]),
        (
            "thinks in the last round",
            [
                "user a<|end|> assistant «<think></think>7<|end|>»",
                "user a<|end|> assistant 7<|end|> user b<|end|> assistant "
                "«<think></think>8<|end|>» ",
            ],
        ),
        (
            "ends its last reply otherwise",
            [
                "user a<|end|>assistant «7<|endoftext|>»",
                "user a<|end|>assistant 7<|end|>user b<|end|>assistant «8<|endoftext|>»",
            ],
        ),
        (
            "adds an EOS to a finished chat",
            ["user a<|end|> assistant «7<|end|>» user b<|end|> assistant «8<|end|>» <|endoftext|>"],
        ),
        (
            "always invites a reply",
            ["user a<|end|> assistant «7<|end|>» user b<|end|> assistant «8<|end|>» assistant"],
        ),
        ("has no end token", ["user aassistant «7»user bassistant «8»"]),
    ],
)
def test_targets_run_from_the_prompt_through_the_end_of_the_turn(name, expected):
    assert [row.rstrip() for row in show(TWO_TURNS, name)] == [row.rstrip() for row in expected]


def test_a_turn_may_end_in_two_tokens_or_in_the_next_turns_first(caplog):
    path = runs.write_records("a.jsonl", [{"messages": TWO_TURNS}])
    both = "7<|end|><|endoftext|>8<|end|><|endoftext|>"
    assert targets(chat_reader("has two end tokens"), path) == [both]
    assert targets(chat_reader("has no end token"), path) == ["7<|start|>8<|start|>"]
    assert "so <|start|>, which opens the next turn, is learned as its end" in caplog.text


def test_reasoning_is_learned_and_then_forgotten_as_at_inference(caplog):
    messages = [
        user("a"),
        calling("boil", {"litres": 2}, reasoning_content="hm"),
        result("hot"),
        assistant("7", thinking="so"),
        user("b"),
        assistant("8", reasoning="ah"),
    ]
    call = '[boil {"litres": 2}]<|end|>'
    assert show(messages, "thinks in the last round") == [
        f"user a<|end|> assistant «<think>hm</think>{call}» tool hot<|end|> "
        "assistant «<think>so</think>7<|end|>»",
        f"user a<|end|> assistant {call} tool hot<|end|> assistant 7<|end|> user b<|end|> "
        "assistant «<think>ah</think>8<|end|>» ",
    ]
    assert "1 chat documents" in caplog.text and "replies take 1 more row" in caplog.text


def test_a_prompt_that_a_finished_reply_does_not_repeat(caplog):
    opens = template(prompt="{% if add_generation_prompt %}<|start|>assistant\n<think>{% endif %}")
    assert show(TWO_TURNS[:2], opens) == ["user a<|end|> assistant <think>«7<|end|>»"]
    assert "the generation prompt ends in '<think>'" in caplog.text


def test_the_templates_variables_hold_in_training_and_prediction():
    switch = "{% if enable_thinking is false %}<think></think>{% endif %}"
    source = TEMPLATES["thinks in the last round"].replace(
        "assistant\n{%", f"assistant\n{switch}{{%"
    )
    keys = {"chat_template_kwargs": {"enable_thinking": False}}
    expected = ["user a<|end|> assistant <think></think>«7<|end|>» "]
    assert show(TWO_TURNS[:2], source, **keys) == expected
    assert show({"messages": TWO_TURNS[:2], **keys}, source) == expected
    the_reader = chat_reader(source, **keys)
    prompt = the_reader.prompt_ids(the_reader.request_fields({"messages": [user("a")]}))
    assert decode(the_reader, prompt).endswith("<think></think>")
    with pytest.raises(DataError, match="line 1: .*could never generate.*enable_thinking: true"):
        show([user("a"), assistant("7", reasoning_content="hm")], source, **keys)
    with pytest.raises(ConfigurationError, match="'chat_template_kwargs' sets 'tokenize'"):
        chat_reader(chat_template_kwargs={"tokenize": True})


def test_a_prompt_that_ends_in_a_space_is_not_joined_to_the_reply(caplog):
    found = show([user("a"), assistant("cat")], "ends its prompt in a space")
    assert found == ["user: a<|end|> assistant: «cat<|end|>»"]
    assert "the generation prompt ends in a space" in caplog.text


def test_a_chat_that_opens_with_a_reply():
    assert show([assistant("a"), *TWO_TURNS[:2]]) == [
        "assistant «a<|end|>» user a<|end|> assistant «7<|end|>» "
    ]
    assert show([assistant("end")], template(prompt="")) == ["assistant «end<|end|>» "]


@pytest.mark.parametrize("extra", [{"id": 1}, {"tool_calls": []}, {"refusal": None, "name": ""}])
@pytest.mark.parametrize("name", ["appends", "thinks in the last round"])
def test_an_unrelated_key_changes_no_target(name, extra):
    assert show([{**message, **extra} for message in TWO_TURNS], name) == show(TWO_TURNS, name)


@pytest.mark.parametrize(
    "start, exchange",
    [([], [user("a"), assistant("cat", id=1)]), ([user("a")], [calling("f", {}), result("b")])],
)
def test_a_template_that_only_appends_is_given_each_turn_a_few_times(start, exchange, monkeypatch):
    the_reader, turns = chat_reader(), []
    apply = the_reader.tokenizer.apply_chat_template

    def counted(messages, **keys):
        turns.append(len(messages))
        return apply(messages, **keys)

    monkeypatch.setattr(the_reader.tokenizer, "apply_chat_template", counted)
    path = runs.write_records("a.jsonl", [{"messages": start + exchange * 1000}])
    (learned,) = targets(the_reader, path)
    assert learned.count("<|end|>") == 1000
    assert sum(turns) < 25 * 2000


@pytest.mark.parametrize(
    "record",
    [
        [user("a"), calling("f", {"<|end|>": 1})],
        [user("a"), calling("f", '{"<|end|>": 1}')],
        [user("a"), calling("<|end|>", {})],
        {"messages": [user("a"), calling("f", {})], "tools": [{"name": "f", "<|end|>": 1}]},
    ],
)
@pytest.mark.parametrize("tojson", ["tojson", "tojson(ensure_ascii=true)"])
def test_a_special_token_spelled_anywhere_in_a_chat_stays_text(record, tojson):
    source = TEMPLATES["appends"].replace("tojson", tojson)
    assert show(record, source)[0].count("<|end|>") == 3
    the_reader = chat_reader(source)
    ((ids, _),) = rows(the_reader, "a.jsonl")
    assert ids.count(the_reader.tokenizer.convert_tokens_to_ids("<|end|>")) == 2


def test_a_parsed_end_token_in_a_reply_is_not_doubled():
    assert show([user("a"), assistant("7<|end|>\n")], parse_special_tokens=True) == show(
        TWO_TURNS[:2]
    )


def chat_config(**changes):
    path = runs.write_records("chats.jsonl", [{"messages": TWO_TURNS[:2]}] * 20)
    paths = {"train_data_path": f"{path}#train", "validation_data_path": f"{path}#validation"}
    paths["dataset_reader.allow_overlap"] = True
    return runs.lm_config({**paths, "dataset_reader.max_length": 64, **changes})


@pytest.mark.parametrize(
    "key, value", [("chat_template", TEMPLATES["trims"]), ("chat_template_kwargs", {"a": 1})]
)
def test_validation_cannot_use_another_template(key, value):
    config = chat_config(**{"dataset_reader.chat_template": "{{ a }}" + TEMPLATES["appends"]})
    config["validation_dataset_reader"] = dict(config["dataset_reader"])
    config["dataset_reader"][key] = value
    with pytest.raises(ConfigurationError, match=f"'{key}' is .* for 'validation_dataset_reader'"):
        runs.build(config)
    runs.build({**config, "validation_data_path": "valid.txt"}, "on_text")


def test_the_predictor_reads_a_chat_as_training_does():
    runs.train(chat_config(**{"dataset_reader.chat_template": TEMPLATES["appends"]}))
    predictor = Predictor.from_path("run/model.tar.gz")
    system = {"role": "system", "content": "red"}
    scored = predictor.predict(messages=[system, *TWO_TURNS[:2]])
    assert scored["tokens"] == ["7", "<|end|>"]
    turns = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "7"}]
    assert predictor.predict(conversations=turns, system="red") == scored
    assert predictor.predict(instruction="a", output="7", system="red") == scored
    assert predictor.predict(prompt=[system, user("a")], completion=[assistant("7")]) == scored
    answer = predictor.predict(messages=[user("a")])
    assert predictor.predict(messages=TWO_TURNS[:2], generate=True) == answer
    assert predictor.predict(instruction="a") == answer
