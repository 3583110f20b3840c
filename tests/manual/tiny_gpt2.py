"""A tiny random GPT-2 in a folder, which stands in for a pretrained one."""

import json

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

WIDTH, CONTEXT = 8, 16
WORDS = ["<end>", "<unknown>", "say", "yes", "no"]
CONFIG = {
    "model_type": "gpt2",
    "n_layer": 1,
    "n_head": 2,
    "n_positions": CONTEXT,
    "layer_norm_epsilon": 1e-5,
    "eos_token_id": 0,
}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "model": {
        "type": "WordLevel",
        "vocab": {word: index for index, word in enumerate(WORDS)},
        "unk_token": "<unknown>",
    },
    "pre_tokenizer": {"type": "Whitespace"},
    "truncation": {"max_length": 1, "stride": 0, "strategy": "LongestFirst", "direction": "Right"},
}
LAYERS = {
    **dict.fromkeys(["ln_f", "h.0.ln_1", "h.0.ln_2"], (WIDTH,)),
    **dict.fromkeys(["h.0.attn.c_proj", "h.0.mlp.c_fc", "h.0.mlp.c_proj"], (WIDTH, WIDTH)),
    "h.0.attn.c_attn": (WIDTH, 3 * WIDTH),
}


def write_model(folder, seed=0):
    folder.mkdir(exist_ok=True)
    shapes = {"wte.weight": (len(WORDS), WIDTH), "wpe.weight": (CONTEXT, WIDTH)}
    for name, shape in LAYERS.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    sampler = np.random.default_rng(seed)
    arrays = {name: sampler.normal(0, 0.3, shape) for name, shape in shapes.items()}
    save_file({k: x.astype(jnp.bfloat16) for k, x in arrays.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
