"""The fine-tuning example on real weights, against the transformers library's PyTorch model."""

import finetune
import gpt2
import jax
import numpy as np
import pytest
from common import IGNORED

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.torch, pytest.mark.pretrained]

NAME = "distilbert/distilgpt2"


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_loss_and_head_gradient_agree_with_pytorch():
    model = gpt2.load_model(NAME)
    params = gpt2.load_params(model)
    pairs = [finetune.encode_pair(r, model) for r in finetune.read_records(finetune.PAIRS)][:4]
    batch = finetune.to_batch(pairs, finetune.input_length(pairs))

    def loss(head, params):
        return finetune.answer_loss(model, finetune.fused_loss, params | {gpt2.HEAD: head}, batch)

    our_loss, our_gradient = jax.jit(jax.value_and_grad(loss))(params[gpt2.HEAD], params)

    # transformers shifts the labels itself, so this also checks the example's shift and mask.
    def padded(rows, filler):
        tensors = [torch.tensor(row) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler)

    theirs = transformers.AutoModelForCausalLM.from_pretrained(NAME).eval().requires_grad_(False)
    head = theirs.lm_head.weight.requires_grad_()
    their_loss = theirs(
        padded([prompt + answer for prompt, answer in pairs], model.end_token),
        labels=padded([[IGNORED] * len(prompt) + answer for prompt, answer in pairs], IGNORED),
    ).loss
    their_loss.backward()

    # Both are float32, and this model's logits are near -100, where one rounding is 4e-6.
    assert relative_error(our_loss, their_loss.item()) < 1e-5
    assert relative_error(our_gradient, head.grad.numpy()) < 1e-4
