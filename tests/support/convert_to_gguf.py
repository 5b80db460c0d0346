"""Download a Llama-architecture model with a SmolLM tokenizer and write it as GGUF: `convert_to_gguf.py REPO OUT`.

conda-forge's llama.cpp has no converter, and the upstream one needs torch. `llama.py` runs this script in an
environment of its own, since its imports are not the project's dependencies.
"""

import json
import sys
from pathlib import Path

import gguf
import huggingface_hub
import ml_dtypes  # noqa: F401  (importing it teaches numpy bfloat16)
import safetensors.numpy

FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


def write_shape(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def write_vocabulary(writer, source):
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    control = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL for token in tokens])
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)
    writer.add_add_bos_token(False)


def write_weights(writer, source, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in safetensors.numpy.load_file(source / "model.safetensors").items():
        if heads := rotated.get(name.split(".")[-2]):
            # Rotary embeddings pair a head's two halves in transformers, and neighbouring rows in llama.cpp.
            tensor = tensor.reshape(heads, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        precision = "float32" if tensor.ndim == 1 else "float16"
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor.astype(precision))


def convert(repository, target):
    source = target.parent / "source"
    for name in FILES:
        huggingface_hub.hf_hub_download(repository, name, local_dir=source)
    config = json.loads((source / "config.json").read_bytes())
    writer = gguf.GGUFWriter(target, "llama")
    write_shape(writer, config)
    write_vocabulary(writer, source)
    write_weights(writer, source, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(sys.argv[1], Path(sys.argv[2]))
