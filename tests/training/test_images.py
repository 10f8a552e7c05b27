import copy
import math

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset
from PIL import Image

from curri_plugins import (
    CurriculumCallback,
    CurriError,
    GroupCallback,
    PackingCallback,
    ReferenceUpdateCallback,
    SoftLabelCallback,
    attach,
)
from tests import tiny

pytestmark = pytest.mark.skipif(not hasattr(transformers, "CLIPImageProcessorPil"), reason="it needs torchvision here")
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% for part in m.content %}"
    "{{ 'tool' if part.type == 'image' else part.text }} {% endfor %}</s> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def rows(count=6):
    pixels = np.random.default_rng(0).integers(0, 256, (count, 8, 8, 3), np.uint8)
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return Dataset.from_list(
        [
            row | {name: [{"role": role, "content": row[name]}] for name, role in roles.items()} | {"images": [image]}
            for row, image in zip(tiny.pairs(count), map(Image.fromarray, pixels), strict=True)
        ]
    )


def build(folder, *callbacks, data=None, **settings):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=tiny.model().config, image_token_index=tiny.WORDS.index("tool")
    )
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    tokenizer = tiny.tokenizer(extra_special_tokens={"image_token": "tool"})
    processor = transformers.LlavaProcessor(images, tokenizer, chat_template=TEMPLATE, image_token="tool", **options)
    settings |= {"policy": transformers.LlavaForConditionalGeneration(config), "max_length": None}
    trainer = tiny.trainer(folder, data=data or rows(), given={"processing_class": processor}, **settings)
    return attach(trainer, *callbacks)


def test_the_curriculum_orders_rows_that_keep_their_images(tmp_path):
    trainer, pixels = build(tmp_path, CurriculumCallback("length", grid=(1, 3), smoothing=0)), []
    watch = tiny.Watch(trainer)
    trainer.model.register_forward_pre_hook(lambda _, a, kw: pixels.append(kw["pixel_values"][:2]), with_kwargs=True)
    trainer.train()
    assert [row % 3 for row in watch.rows] == [2, 2, 1, 1, 0, 0]
    own = trainer.processing_class.image_processor(
        [rows()[row]["images"][0] for row in watch.rows], return_tensors="pt"
    )
    assert torch.equal(torch.cat(pixels).cpu(), own["pixel_values"])


@pytest.mark.parametrize("peft", [None, tiny.lora()], ids=["full", "lora"])
@pytest.mark.slow
def test_the_reference_moves_and_the_run_resumes_exactly(tmp_path, peft):
    def run(resume=None, **settings):
        policy = {"name": "kl_adaptive", "threshold": 0, "every": 2, "batches": 1, "max_kl": None}
        callbacks = CurriculumCallback("length", grid=(1, 1), pacing="equal"), ReferenceUpdateCallback(policy)
        trainer = build(tmp_path, *callbacks, peft=copy.deepcopy(peft), num_train_epochs=2, **settings)
        trainer.train(resume)
        return tiny.logged(trainer), tiny.weights(trainer.model)

    losses, weights = run(save_strategy="steps", save_steps=3)
    assert [loss == pytest.approx(math.log(2), abs=1e-6) for loss in losses] == [True, False] * 3
    resumed = run(str(tmp_path / "checkpoint-3"))
    assert resumed[0] == losses
    assert tiny.same(resumed[1], weights)
    with pytest.raises(CurriError, match="other rows"):
        run(str(tmp_path / "checkpoint-3"), data=rows(7).select(range(1, 7)))


def test_the_kl_check_sees_the_images(tmp_path):
    found = []

    def policy(context):
        found.append(context.estimate_kl(batches=1, per="sequence"))
        return False

    trainer = build(tmp_path, ReferenceUpdateCallback(policy), data=rows(2))
    trainer.train()
    batch = trainer.data_collator([*rows(2)]).to(tiny.DEVICE)
    answered = batch.pop("completion_mask")[:2, 1:]
    with torch.no_grad():
        ours, theirs = (model(**batch).logits[:2, :-1].log_softmax(-1) for model in (trainer.model, trainer.ref_model))
    assert found == pytest.approx([((ours.exp() * (ours - theirs)).sum(-1) * answered).sum().item() / 2], rel=1e-3)


def test_packing_leaves_them_to_the_stock_path(tmp_path):
    plain, packed = build(tmp_path), build(tmp_path, PackingCallback())
    plain.train()
    with pytest.warns(UserWarning, match="does not pack"):
        packed.train()
    assert tiny.logged(packed) == tiny.logged(plain)


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (CurriculumCallback, "would not see the images"),
        (lambda: CurriculumCallback("length", "held_out_margin"), "would not see the images"),
        (SoftLabelCallback, "on text"),
        (GroupCallback, "on text"),
    ],
)
def test_what_would_not_see_them_is_refused(tmp_path, callback, message):
    with pytest.raises(CurriError, match=message):
        build(tmp_path, callback()).train()
