"""GPT-2 in plain JAX, read from and written to the Hugging Face format."""

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from common import InputError, Params, file_errors, read_text
from jax import Array

with suppress(ModuleNotFoundError):  # `require_extra` reports it.
    from huggingface_hub import snapshot_download
    from safetensors import SafetensorError, safe_open
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer

MODULES = ("huggingface_hub", "safetensors", "tokenizers")  # for `require_extra`
HEAD = "wte.weight"  # The token embedding is also the output head.

# Settings that would change the arithmetic below, each with the one value that it implements.
_ARCHITECTURE = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "tie_word_embeddings": True,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}
_WEIGHTS = "model*.safetensors"
_SIZES = ("n_layer", "n_head", "n_positions", "layer_norm_epsilon", "eos_token_id")
_BLOCK_LAYERS = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")


@dataclass(frozen=True)
class Gpt2:
    """Everything about a model but its parameters."""

    name: str
    folder: Path
    tokenizer: Any
    layers: int
    heads: int
    context: int
    epsilon: float
    end_token: int

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def hidden_states(self, params: Params, tokens: Array) -> Array:
        """From `[batch, length]` tokens to the `[batch, length, width]` input of the head."""

        def dense(name: str, x: Array) -> Array:
            return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

        def norm(name: str, x: Array) -> Array:
            standard = jax.nn.standardize(
                x, variance=x.var(-1, keepdims=True), epsilon=self.epsilon
            )
            return standard * params[f"{name}.weight"] + params[f"{name}.bias"]

        def attention(name: str, x: Array) -> Array:
            heads = dense(f"{name}.c_attn", x).reshape(*tokens.shape, 3, self.heads, -1)
            mixed = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
            return dense(f"{name}.c_proj", mixed.reshape(x.shape))

        def mlp(name: str, x: Array) -> Array:
            return dense(f"{name}.c_proj", jax.nn.gelu(dense(f"{name}.c_fc", x)))

        x = params[HEAD][tokens] + params["wpe.weight"][: tokens.shape[1]]
        # XLA's CPU matmuls are faster with the batch and position axes as one.
        x = x.reshape(tokens.size, -1)
        for layer in range(self.layers):
            x += attention(f"h.{layer}.attn", norm(f"h.{layer}.ln_1", x))
            x += mlp(f"h.{layer}.mlp", norm(f"h.{layer}.ln_2", x))
        return norm("ln_f", x).reshape(*tokens.shape, -1)


def load_model(name: str) -> Gpt2:
    """`name` is a folder, or a model on the Hugging Face hub. No weights are fetched yet."""
    config = _read_config(name, _fetch(name, "config.json") / "config.json")
    folder = _fetch(name, "tokenizer.json")
    tokenizer = _read_tokenizer(folder / "tokenizer.json")
    return Gpt2(name, folder, tokenizer, *(config[size] for size in _SIZES))


def load_params(model: Gpt2) -> Params:
    """They come in float32."""
    layers = ["ln_f", *(f"h.{i}.{layer}" for i in range(model.layers) for layer in _BLOCK_LAYERS)]
    wanted = {HEAD, "wpe.weight", *(f"{x}.{part}" for x in layers for part in ("weight", "bias"))}
    params = {}
    for path in _fetch(model.name, _WEIGHTS).glob(_WEIGHTS):
        try:
            with safe_open(path, "numpy") as file:
                for stored in file.offset_keys():
                    if (key := stored.removeprefix("transformer.")) in wanted:
                        params[key] = jnp.asarray(file.get_tensor(stored), jnp.float32)
        except SafetensorError as error:
            raise InputError(f"{path} is not a safetensors file: {error}") from error
    if missing := wanted - params.keys():
        raise InputError(f"{model.name} has no model.safetensors that holds {min(missing)}")
    tokens = max(len(model.tokenizer.get_vocab()), model.end_token + 1)
    if tokens > len(params[HEAD]):
        raise InputError(f"{model.name} has {tokens} tokens, but embeds only {len(params[HEAD])}")
    return params


def save(model: Gpt2, params: Params, folder: Path) -> None:
    """Writes a folder that this module and the transformers library both read."""
    arrays = {f"transformer.{name}": np.asarray(array) for name, array in params.items()}
    with file_errors(folder):
        for name in ("config.json", "tokenizer.json"):
            shutil.copyfile(model.folder / name, folder / name)
        save_file(arrays, folder / "model.safetensors", metadata={"format": "pt"})


def _fetch(name: str, pattern: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(snapshot_download(name, allow_patterns=pattern))
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} is neither a folder nor a model on the hub: {reason}") from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(read_text(path))}
    except (json.JSONDecodeError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object: {error}") from error


def _read_tokenizer(path: Path) -> Any:
    # A saved tokenizer may pad or cut short every text.
    settings = _read_json(path) | {"padding": None, "truncation": None}
    try:
        tokenizer = Tokenizer.from_str(json.dumps(settings))
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{path} is not a tokenizer: {error}") from error
    # From version 1.0 of the library, only a compiled tokenizer encodes.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _read_config(name: str, path: Path) -> dict[str, Any]:
    config = {"model_type": None} | _read_json(path)
    for setting, implemented in _ARCHITECTURE.items():
        if config.get(setting, implemented) != implemented:
            raise InputError(
                f"{name} has {setting}={config[setting]!r}, but this example runs only GPT-2 "
                f"models with {setting}={implemented!r}, such as distilbert/distilgpt2"
            )
    for size in _SIZES:
        if not isinstance(config.get(size), int | float):
            raise InputError(f"{path} must give a number for {size}, got {config.get(size)!r}")
    return config
