"""Writes small models with random weights and no tokenizer, which run llama.cpp's real cache code.

usage: tiny_gguf.py OUT_DIR
"""

import sys
from pathlib import Path

import gguf
import numpy as np

EMBEDDING, FEED_FORWARD, VOCABULARY, HEADS, KV_HEADS, HEAD, LAYERS = 128, 256, 512, 4, 2, 32, 4
WINDOW = 128


class RandomGguf(gguf.GGUFWriter):
    def __init__(self, path: Path, arch: str, seed: int = 0, split_max_tensors: int = 0) -> None:
        super().__init__(path, arch, split_max_tensors=split_max_tensors)
        self.random = np.random.default_rng(seed)

    def add_random(self, name: str, *shape: int) -> None:
        self.add_tensor(name, (self.random.standard_normal(shape) / np.sqrt(shape[-1])).astype(np.float32))

    def add_constant(self, name: str, *shape: int, value: float = 1) -> None:
        self.add_tensor(name, np.full(shape, value, np.float32))

    def save(self) -> None:
        self.write_header_to_file()
        self.write_kv_data_to_file()
        self.write_tensors_to_file()
        self.close()


def add_mamba_layer(model: RandomGguf, layer: str) -> None:
    inner = 2 * EMBEDDING
    model.add_random(f"{layer}.ssm_in.weight", 2 * inner, EMBEDDING)
    model.add_random(f"{layer}.ssm_conv1d.weight", inner, 4)
    model.add_random(f"{layer}.ssm_conv1d.bias", inner)
    model.add_random(f"{layer}.ssm_x.weight", 40, inner)
    model.add_random(f"{layer}.ssm_dt.weight", inner, 8)
    model.add_random(f"{layer}.ssm_dt.bias", inner)
    model.add_constant(f"{layer}.ssm_a", inner, 16, value=-0.01)
    model.add_constant(f"{layer}.ssm_d", inner)
    model.add_random(f"{layer}.ssm_out.weight", EMBEDDING, inner)


def add_convolution(model: RandomGguf, layer: str) -> None:
    model.add_random(f"{layer}.shortconv.conv.weight", EMBEDDING, 3)
    model.add_random(f"{layer}.shortconv.in_proj.weight", 3 * EMBEDDING, EMBEDDING)
    model.add_random(f"{layer}.shortconv.out_proj.weight", EMBEDDING, EMBEDDING)


def add_attention(model: RandomGguf, layer: str) -> None:
    model.add_random(f"{layer}.attn_q.weight", EMBEDDING, EMBEDDING)
    model.add_random(f"{layer}.attn_k.weight", KV_HEADS * HEAD, EMBEDDING)
    model.add_random(f"{layer}.attn_v.weight", KV_HEADS * HEAD, EMBEDDING)
    model.add_random(f"{layer}.attn_output.weight", EMBEDDING, EMBEDDING)
    if model.arch in ("gemma3", "lfm2"):
        model.add_constant(f"{layer}.attn_q_norm.weight", HEAD)
        model.add_constant(f"{layer}.attn_k_norm.weight", HEAD)


def add_feed_forward(model: RandomGguf, layer: str) -> None:
    if model.arch == "gemma3":
        model.add_constant(f"{layer}.post_attention_norm.weight", EMBEDDING)
        model.add_constant(f"{layer}.post_ffw_norm.weight", EMBEDDING)
    model.add_constant(f"{layer}.ffn_norm.weight", EMBEDDING)
    model.add_random(f"{layer}.ffn_gate.weight", FEED_FORWARD, EMBEDDING)
    model.add_random(f"{layer}.ffn_up.weight", FEED_FORWARD, EMBEDDING)
    model.add_random(f"{layer}.ffn_down.weight", EMBEDDING, FEED_FORWARD)


def add_shape(model: RandomGguf) -> None:
    model.add_block_count(LAYERS)
    model.add_context_length(8192)
    model.add_embedding_length(EMBEDDING)
    model.add_vocab_size(VOCABULARY)
    model.add_layer_norm_rms_eps(1e-5)
    model.add_tokenizer_model("no_vocab")
    model.add_feed_forward_length(0 if model.arch == "mamba" else FEED_FORWARD)
    model.add_head_count(0 if model.arch == "mamba" else HEADS)
    if model.arch == "mamba":
        model.add_ssm_conv_kernel(4)
        model.add_ssm_inner_size(2 * EMBEDDING)
        model.add_ssm_state_size(16)
        model.add_ssm_time_step_rank(8)
    elif model.arch == "lfm2":
        model.add_head_count_kv([KV_HEADS * (index % 2) for index in range(LAYERS)])
        model.add_shortconv_l_cache(3)
    else:
        model.add_head_count_kv(KV_HEADS)
    if model.arch == "gemma3":
        model.add_sliding_window(WINDOW)
        # Only the last layer has full attention.
        model.add_sliding_window_pattern(LAYERS)


def make_model(path: Path, arch: str, seed: int = 0, split_max_tensors: int = 0) -> RandomGguf:
    model = RandomGguf(path, arch, seed, split_max_tensors)
    add_shape(model)
    model.add_random("token_embd.weight", VOCABULARY, EMBEDDING)
    model.add_constant("token_embd_norm.weight" if arch == "lfm2" else "output_norm.weight", EMBEDDING)
    for index in range(LAYERS):
        layer = f"blk.{index}"
        model.add_constant(f"{layer}.attn_norm.weight", EMBEDDING)
        if arch == "mamba":
            add_mamba_layer(model, layer)
        else:
            (add_convolution if arch == "lfm2" and index % 2 == 0 else add_attention)(model, layer)
            add_feed_forward(model, layer)
    return model


def make_lora(path: Path, seed: int) -> RandomGguf:
    rank = 4
    lora = RandomGguf(path, "llama", seed)
    lora.add_type(gguf.GGUFType.ADAPTER)
    lora.add_string(gguf.Keys.Adapter.TYPE, "lora")
    lora.add_float32(gguf.Keys.Adapter.LORA_ALPHA, rank)
    for index in range(LAYERS):
        lora.add_random(f"blk.{index}.attn_v.weight.lora_a", rank, EMBEDDING)
        lora.add_random(f"blk.{index}.attn_v.weight.lora_b", KV_HEADS * HEAD, rank)
    return lora


def write_all(out: Path) -> None:
    out.mkdir()
    make_model(out / "dense.gguf", "llama").save()
    make_model(out / "dense-other.gguf", "llama", seed=1).save()
    make_model(out / "split.gguf", "llama", split_max_tensors=20).save()
    make_model(out / "split-other.gguf", "llama", seed=1, split_max_tensors=20).save()
    make_model(out / "window.gguf", "gemma3").save()
    make_model(out / "recurrent.gguf", "mamba").save()
    make_model(out / "hybrid.gguf", "lfm2").save()
    make_model(out / "diffusion.gguf", "dream").save()
    make_lora(out / "lora.gguf", seed=2).save()
    make_lora(out / "lora-other.gguf", seed=3).save()

    hybrid_window = make_model(out / "hybrid-window.gguf", "lfm2")
    hybrid_window.add_sliding_window(WINDOW)
    hybrid_window.save()

    non_causal = make_model(out / "non-causal.gguf", "llama")
    non_causal.add_causal_attention(False)
    non_causal.save()

    long_rope = make_model(out / "long-rope.gguf", "llama")
    long_rope.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE)
    long_rope.add_rope_scaling_orig_ctx_len(1024)
    long_rope.add_constant("rope_factors_long.weight", HEAD // 2, value=4)
    long_rope.add_constant("rope_factors_short.weight", HEAD // 2)
    long_rope.save()


if __name__ == "__main__":
    write_all(Path(sys.argv[1]))
