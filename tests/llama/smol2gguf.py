"""SmolLM2-135M-Instruct -> GGUF, without torch.  Usage: smol2gguf.py OUT.gguf
Needs: pip install gguf safetensors ml_dtypes huggingface_hub"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (ml_dtypes teaches numpy bfloat16)
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file


def get(name):
    return Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name))


c, tok = (json.loads(get(f).read_bytes()) for f in ("config.json", "tokenizer.json"))
heads, kv, layers = c["num_attention_heads"], c["num_key_value_heads"], c["num_hidden_layers"]
w = gguf.GGUFWriter(sys.argv[1], "llama")
w.add_block_count(layers)
w.add_context_length(c["max_position_embeddings"])
w.add_embedding_length(c["hidden_size"])
w.add_feed_forward_length(c["intermediate_size"])
w.add_head_count(heads)
w.add_head_count_kv(kv)
w.add_rope_freq_base(c["rope_theta"])
w.add_layer_norm_rms_eps(c["rms_norm_eps"])
vocab = sorted(tok["model"]["vocab"], key=tok["model"]["vocab"].get)
special = {t["content"] for t in tok["added_tokens"]}
w.add_tokenizer_model("gpt2")
w.add_tokenizer_pre("smollm")
w.add_token_list(vocab)
w.add_token_types([3 if t in special else 1 for t in vocab])
gguf.SpecialVocab(get("tokenizer_config.json").parent, load_merges=True).add_to_gguf(w)
w.add_add_bos_token(False)
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
for name, t in load_file(get("model.safetensors")).items():
    t = t.astype("float32")
    if n := heads if "q_proj" in name else kv if "k_proj" in name else 0:  # rotary layout
        t = t.reshape(n, 2, -1, t.shape[1]).swapaxes(1, 2).reshape(t.shape)
    q = gguf.GGMLQuantizationType.Q8_0 if t.ndim == 2 else gguf.GGMLQuantizationType.F32
    w.add_tensor(names.get_name(name, (".weight",)), gguf.quantize(t, q), raw_dtype=q)
w.write_header_to_file()
w.write_kv_data_to_file()
w.write_tensors_to_file()
w.close()
