"""A reward model gets the input that its own trainer, or its card, gives it."""

import json

import pytest
import torch
import trl
from peft import get_peft_model
from tokenizers import AddedToken, processors
from transformers import AutoConfig, AutoModelForSequenceClassification

from curri_plugins import CurriError
from curri_plugins.judges.resolve import resolve_judge
from tests import tiny
from tests.data.test_preferences import assistant, user

PAIRS = tiny.pairs(4).map(lambda row: {side: f"{row[side]} " for side in ("chosen", "rejected")})
CHATS = PAIRS.map(
    lambda row: (
        {"prompt": [user(row["prompt"])], "tools": json.dumps([{"name": "f"}])}
        | {side: [assistant(row[side])] for side in ("chosen", "rejected")}
    )
)


def classifier(**changes):
    return tiny.model(auto=AutoModelForSequenceClassification, **{"num_labels": 1} | changes).eval()


def rewards(judge, prompts, completions, **columns):
    return resolve_judge(judge).instance(list(prompts), list(completions), **columns)


def trained(folder, model, tokenizer, data, peft=None):
    """Saves it in `folder`, and returns the trainer's own scores of the chosen responses."""
    trainer = trl.RewardTrainer(
        model, tiny.config(folder, trl.RewardConfig), train_dataset=data, processing_class=tokenizer, peft_config=peft
    )
    trainer.train()
    trainer.save_model()
    batch = trainer.data_collator(list(trainer.train_dataset))
    with torch.no_grad():
        return trainer.model.eval()(**batch).logits[: len(data), 0].tolist()


def encoder():
    words = [*tiny.WORDS, "[CLS]", "[SEP]"]
    tokenizer = tiny.tokenizer(words, chat_template=None, cls_token="[CLS]", sep_token="[SEP]")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [(word, words.index(word)) for word in words[-2:]]
    )
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = AutoConfig.for_model("bert", vocab_size=len(words), num_labels=1, initializer_range=0.5, **sizes)
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(config).eval(), tokenizer


@pytest.mark.parametrize("pad", ["<pad>", None])
@pytest.mark.parametrize("lora", [False, True])
def test_plain_text_gets_its_end_token(tmp_path, lora, pad):
    tiny.model(pad_token_id=None).save_pretrained(tmp_path / "base")
    peft = tiny.lora(task_type="SEQ_CLS", target_modules=["v_proj"]) if lora else None
    tokenizer = tiny.tokenizer(chat_template=None, pad_token=pad)
    expected = trained(tmp_path / "judge", str(tmp_path / "base"), tokenizer, PAIRS, peft)
    assert rewards(tmp_path / "judge", PAIRS["prompt"], PAIRS["chosen"]) == pytest.approx(expected, abs=1e-5)


def test_a_chat_model_gets_its_template_and_tools_and_shows_its_first_input(tmp_path, capsys):
    expected = trained(tmp_path, classifier(), tiny.tokenizer(), CHATS)
    tools = {"tools": list(CHATS["tools"])}
    assert rewards(tmp_path, CHATS["prompt"], CHATS["chosen"], **tools) == pytest.approx(expected, abs=1e-5)
    assert f"input_format='chat': 'tool user {PAIRS[0]['prompt']} </s> assistant a" in capsys.readouterr().out
    with pytest.raises(CurriError, match=r"input_format='chat' .* or 'text_with_eos'"):
        rewards(tmp_path, PAIRS["prompt"], PAIRS["chosen"], **tools)
    judge = {"name": "reward_model", "model": tmp_path, "input_format": "chat"}
    assert rewards(judge, PAIRS["prompt"], PAIRS["chosen"], **tools) == pytest.approx(expected, abs=1e-5)


def test_the_format_can_be_set(tmp_path):
    expected = trained(tmp_path, classifier(), tiny.tokenizer(), PAIRS)
    judge = {"name": "reward_model", "model": tmp_path, "input_format": "text_with_eos"}
    assert rewards(judge, PAIRS["prompt"], PAIRS["chosen"]) == pytest.approx(expected, abs=1e-5)


def test_a_cross_encoder_gets_a_pair_of_texts_unless_trl_trained_it(tmp_path):
    model, tokenizer = encoder()
    judge = {"name": "reward_model", "model": model, "tokenizer": tokenizer}
    prompts, responses = [*PAIRS["prompt"], "a"], [*PAIRS["chosen"], ""]
    expected = model(**tokenizer(prompts, responses, padding=True, return_tensors="pt")).logits[:, 0].tolist()
    assert rewards(judge, prompts, responses) == pytest.approx(expected, abs=1e-5)
    cut = model(**tokenizer("d", "e f", return_tensors="pt")).logits.item()
    assert rewards(judge | {"max_length": 6}, ["a b c d"], ["e f"]) == pytest.approx([cut], abs=1e-5)
    expected = trained(tmp_path, model, tokenizer, PAIRS)
    assert rewards(tmp_path, PAIRS["prompt"], PAIRS["chosen"]) == pytest.approx(expected, abs=1e-5)


def test_a_scalar_head_whose_configuration_names_no_labels(tmp_path):
    classifier().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    expected, config = rewards(tmp_path, ["a"], [" b"]), json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({k: v for k, v in config.items() if "label" not in k}))
    assert rewards(tmp_path, ["a"], [" b"]) == expected


def test_an_adapter_without_a_head_is_refused(tmp_path):
    (base := tiny.model()).save_pretrained(tmp_path / "base")
    base.name_or_path = str(tmp_path / "base")
    get_peft_model(base, tiny.lora()).save_pretrained(tmp_path / "adapter")
    tiny.tokenizer().save_pretrained(tmp_path / "adapter")
    with pytest.raises(CurriError, match=r"no weights for score\.weight"):
        resolve_judge(tmp_path / "adapter")


def test_logits_of_one_dimension():
    def flatten(module, args, output):
        output.logits = output.logits[:, 0]

    model, judge = classifier(), {"name": "reward_model", "tokenizer": tiny.tokenizer()}
    expected = rewards(judge | {"model": model}, PAIRS["prompt"], PAIRS["chosen"])
    model.register_forward_hook(flatten)
    model.config.id2label = {0: "LABEL_0", 1: "LABEL_1"}
    assert rewards(judge | {"model": model}, PAIRS["prompt"], PAIRS["chosen"]) == expected


def test_a_turn_marker_that_is_not_special_stays_text():
    tokenizer, heard = tiny.tokenizer(chat_template=tiny.TEMPLATE.replace("</s>", "<end>")), []
    tokenizer.add_tokens([AddedToken(word, special=False) for word in ("<end>", "<td>")])
    model = classifier(vocab_size=len(tokenizer))
    model.register_forward_pre_hook(lambda _, args, kwargs: heard.extend(kwargs["input_ids"][0]), with_kwargs=True)
    rewards(
        {"name": "reward_model", "model": model, "tokenizer": tokenizer}, [[user("a")]], [[assistant("<td> <end>")]]
    )
    assert [tokenizer.convert_ids_to_tokens(heard).count(word) for word in ("<end>", "<td>")] == [2, 1]


def test_a_template_that_refuses_a_system_turn_says_so():
    tokenizer = tiny.tokenizer(chat_template=tiny.NO_SYSTEM_TEMPLATE)
    with pytest.raises(CurriError, match="reward model's chat template refuses a conversation: No system"):
        rewards(
            {"name": "reward_model", "model": classifier(), "tokenizer": tokenizer},
            [[{"role": "system", "content": "a"}, user("b")]],
            [[assistant("c")]],
        )
