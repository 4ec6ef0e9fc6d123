"""A tiny random model of any architecture in Transformers, and ways to run it."""

import copy
import inspect
from contextlib import suppress

import torch
import transformers
from transformers.models.auto import modeling_auto

# A causal model has a cache, so that head is preferred.
_HEADS = {
    transformers.AutoModelForSeq2SeqLM: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModel: modeling_auto.MODEL_MAPPING_NAMES,
}
ARCHITECTURES = sorted({kind for kinds in _HEADS.values() for kind in kinds})

VOCABULARY, LENGTH, STEPS, PADDING = 512, 24, 2, (0, 5, 11)
_MOST_PARAMETERS = 60e6

# Configs have many names for each size.
_SIZES = {
    64: """hidden_size d_model n_embd n_embed embed_dim dim emb_dim embedding_size embedding_dim
        word_embed_proj_dim input_embedding_size output_embedding_size pooler_hidden_size d_embed
        intermediate_size ffn_dim d_ff n_inner dff d_inner hidden_dim ffn_hidden_size mlp_dim
        encoder_ffn_dim decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size
        intermediate_size_mlp expert_ffn_hidden_size dense_intermediate_size lru_width
        shared_intermediate_size cross_attention_hidden_size projection_dim out_hidden_size
        mamba_d_ssm encoder_hidden_size decoder_hidden_size image_size""",
    32: "kv_lora_rank q_lora_rank o_lora_rank",
    16: """head_dim d_kv d_head kv_channels v_head_dim global_head_dim swa_head_dim swa_v_head_dim
        linear_key_head_dim linear_value_head_dim mamba_d_state ssm_state_size state_size
        hidden_size_per_layer_input mamba_chunk_size chunk_size mamba_head_dim""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    10: "sliding_window attention_chunk_size sliding_window_size local_attention",
    4: """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads
        decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads
        swa_num_attention_heads linear_num_key_heads linear_num_value_heads mamba_n_heads
        mamba_num_heads""",
    # Every expert is used, since a near tie between two would swamp the error of attention.
    2: """num_key_value_heads swa_num_key_value_heads num_kv_heads num_experts num_local_experts
        n_routed_experts moe_num_experts num_experts_per_tok moe_topk moe_k top_k_experts""",
    1: "n_group n_groups n_shared_experts topk_group first_k_dense_replace",
    0: "num_kv_shared_layers zero_expert_num",
    VOCABULARY: """vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size
        decoder_vocab_size entity_vocab_size""",
}
_DEPTHS = """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth
    num_encoder_layers num_decoder_layers"""

# Sizes depend on each other in many ways, so these changes are tried in turn.
_ATTEMPTS = (
    {},
    {"num_key_value_heads": 4, "head_dim": 8},
    {"num_key_value_heads": 4, "is_decoder": True},
    {"depth": 6},
    {"unset": "filled in", "pad_token_id": 0, "default_language": "en_XX"},
    {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, "attn_layer_indices": [1]},
    {"layer_types": ["linear_attention", "full_attention"]},
    *({"rope_parameters": {"mrope_section": x}} for x in ([2, 3, 3], [2, 1, 1], [3, 3, 2])),
    {"num_heads": 8, "n_groups": 1, "expand": 2},
)


class Unbuildable(Exception):
    """Transformers itself cannot run this architecture at a tiny size, on these inputs."""


def _shrunk(config, changes):
    """The arguments for a small config like this one."""
    depth = changes.get("depth", 2)
    sizes = {name: size for size, names in _SIZES.items() for name in names.split()}
    sizes |= dict.fromkeys(_DEPTHS.split(), depth)
    layers, fields = getattr(config, "num_hidden_layers", None), {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            fields[name] = type(value)(**_shrunk(value, changes))
        elif name == "rope_parameters" and value and name in changes:
            fields[name] = value | changes[name]
        elif name in changes:
            fields[name] = changes[name]
        elif name in sizes and (type(value) is int or (value is None and "unset" in changes)):
            fields[name] = sizes[name]
        elif name.endswith(("token_id", "_index")) and type(value) is int and value >= VOCABULARY:
            fields[name] = 2
        elif type(value) is list and len(value) == layers and "layer" in name:
            kinds = [each for i, each in enumerate(value) if each not in value[:i]]
            fields[name] = (kinds * depth)[:depth]
    if config.is_heterogeneous:  # some layers have sizes of their own, which it does not list
        fields["global_head_dim"] = sizes["global_head_dim"]
    return fields


def configs(kind):
    default = transformers.AutoConfig.for_model(kind)
    for changes in _ATTEMPTS:
        with suppress(Exception):
            yield type(default)(**_shrunk(default, changes))


def build(config, implementation, dtype=torch.float32, experts="eager"):
    head = next(head for head, kinds in _HEADS.items() if config.model_type in kinds)
    options = {"attn_implementation": implementation, "experts_implementation": experts}
    return head.from_config(copy.deepcopy(config), dtype=dtype, **options).eval()


def eager_model(kind, device):
    """In fp32, with weights that fp16 holds, and large enough that attention is far from flat."""
    reason = "It has no default config."
    with suppress(Exception):
        for config in configs(kind):
            try:
                with torch.device("meta"):
                    assert build(config, "eager").num_parameters() < _MOST_PARAMETERS
                torch.manual_seed(0)
                model = build(config, "eager")
                model.whole_config = config  # a model may keep only a part of it
                for name, weight in model.named_parameters():
                    if weight.dim() > 1 and weight.is_floating_point():
                        weight.data.normal_(0, max(weight[0].numel(), 64) ** -0.5)
                    elif "sink" in name:
                        weight.data.normal_(1, 1)
                    weight.data = weight.data.half().to(weight.dtype)
                assert run(model.to(device), "whole", False).isfinite().all()
                return model
            except Exception as error:
                reason = f"{type(error).__name__}: {error}"
    raise Unbuildable(reason)


def loaded_like(model, implementation, dtype, experts="eager"):
    other = build(model.whole_config, implementation, dtype, experts)
    other.load_state_dict(model.state_dict())
    return other.to(_weight(model).device)


def _weight(model):
    return next(model.parameters())


@torch.no_grad()
def run(model, padding, cached):
    """The outputs at real tokens. `padding` is "whole", "left" or "right"."""
    torch.manual_seed(0)
    inputs, is_real = _inputs(model, padding)
    if cached:
        options = {"max_new_tokens": 1 + STEPS, "do_sample": False, "num_beams": 1}
        options |= {"output_logits": True, "return_dict_in_generate": True, "use_cache": True}
        inputs.pop("decoder_input_ids", None)
        # Every model is led along the same tokens, or one near tie would part them for good.
        options["prefix_allowed_tokens_fn"] = lambda _, tokens: [7 + len(tokens)]
        return torch.stack(model.generate(**inputs, **options, pad_token_id=0).logits).float()
    outputs = model(**inputs)
    first = next(x for x in outputs.values() if torch.is_tensor(x) and x.dim() > 1)
    is_by_token = first.shape[:2] == is_real.shape and "decoder_input_ids" not in inputs
    return (first[is_real] if is_by_token else first).float()


def _inputs(model, padding):
    batch, taken = len(PADDING), inspect.signature(model.forward).parameters
    is_real = torch.arange(LENGTH) >= torch.tensor(PADDING)[:, None] * (padding != "whole")
    is_real = is_real.flip(1) if padding == "right" else is_real
    config = getattr(model.config, "vision_config", model.config)
    inputs = {}
    if "input_ids" in taken:
        inputs["input_ids"] = torch.randint(3, 200, (batch, LENGTH))
        inputs["attention_mask"] = is_real.long()
    elif padding != "whole":
        raise Unbuildable("It takes no tokens.")
    if "pixel_values" in taken and (not inputs or "return_loss" in taken):
        size = getattr(config, "image_size", 64)
        size = (size, size) if isinstance(size, int) else size
        inputs["pixel_values"] = torch.randn(batch, getattr(config, "num_channels", 3), *size)
    elif "input_values" in taken and not inputs:
        inputs["input_values"] = torch.randn(batch, 8000)
    elif "input_features" in taken and not inputs:
        bins = getattr(config, "num_mel_bins", 80)
        inputs["input_features"] = torch.randn(batch, 96, bins)
    if model.config.is_encoder_decoder and "decoder_input_ids" in taken:
        inputs["decoder_input_ids"] = torch.randint(3, 200, (batch, LENGTH - 7))
    for name, value in inputs.items():
        value = value.half().to(_weight(model).dtype) if value.is_floating_point() else value
        inputs[name] = value.to(_weight(model).device)
    return inputs, is_real.to(_weight(model).device)
