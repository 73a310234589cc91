"""Stock architectures of timm and transformers, shrunk, with random weights and a few inputs."""

from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from experiments.shared.datasets import Inputs

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

EXAMPLES = 3
CLASSES = 2
TOKENS = 12
Built = tuple[nn.Module, Inputs]

# Words in timm's names, from the smallest models up.
_SIZES = "test zepto atto femto pico nano xxs xxs24 xxtiny tiny ti xs t 88m b0 s small".split()  # noqa: SIM905
_MOST_WEIGHTS = 40_000_000
_VOCABULARY = 100

# By value, the names under which transformers' configurations hold a size.
_TEXT_SIZES = {
    32: """hidden_size d_model n_embd dim emb_dim embedding_size embed_dim pooler_hidden_size
        true_hidden_size intra_bottleneck_size d_latents input_embedding_size entity_emb_size
        output_embedding_size pronunciation_embed_dim shape_embed_dim mm_hidden_size""",
    24: """intermediate_size d_ff d_inner n_inner hidden_dim ffn_dim encoder_ffn_dim dff
        decoder_ffn_dim ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size
        feed_forward_size entity_vocab_size pronunciation_vocab_size shape_vocab_size""",
    16: """head_dim d_head d_kv kv_channels attention_head_size v_head_dim kv_lora_rank
        q_lora_rank linear_key_head_dim linear_value_head_dim""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim num_latents",
    4: "num_experts num_local_experts n_routed_experts",
    2: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers
        num_decoder_layers num_attention_heads num_key_value_heads n_head n_heads num_heads
        encoder_attention_heads decoder_attention_heads num_experts_per_tok
        linear_num_key_heads linear_num_value_heads num_self_attends_per_block""",
    1: "n_group topk_group first_k_dense_replace",
    _VOCABULARY: "vocab_size",
}
_SIZE_OF = {name: size for size, names in _TEXT_SIZES.items() for name in names.split()}
_MIXED = {"layer_types": ["linear_attention", "full_attention"]}
_RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}  # as all checkpoints have
_ODD_CONFIGURATIONS: dict[str, dict[str, object]] = {
    "deberta": _RELATIVE,
    "deberta-v2": _RELATIVE | {"share_att_key": True, "norm_rel_ebd": "layer_norm"},
    "funnel": {"block_sizes": [1, 1], "num_hidden_layers": None},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "layoutlmv3": {"hidden_size": 36, "coordinate_size": 6, "shape_size": 6, "visual_embed": False},
    "lilt": {"hidden_size": 48},
    "longformer": {"attention_window": 4},
    "mistral4": {"head_dim": 16},
    "qwen3_5_text": _MIXED,
    "qwen3_next": _MIXED,
    "qwen4_text": _MIXED,
    "reformer": {
        "attn_layers": ["local", "local"],
        "axial_pos_embds_dim": [16, 16],
        "axial_pos_shape": [4, 4],
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 8, "use_mamba_kernels": False},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "use_mamba_kernels": False},
}


@cache
def timm_families() -> dict[str, Callable[[], Built]]:
    """Return a builder for each family's model that sounds smallest, by that model's name."""
    import timm

    def rank(name: str) -> int:
        words = name.split("_")
        return min((_SIZES.index(word) for word in words if word in _SIZES), default=len(_SIZES))

    names = (min(timm.list_models(module=family), key=rank) for family in timm.list_modules())
    return {name: partial(_image_model, name) for name in names}


def sequence_classifiers() -> dict[str, Callable[[], Built]]:
    """Return a builder for each kind of model in transformers that can classify sequences."""
    from transformers.models.auto import modeling_auto

    kinds = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    return {kind: partial(_text_model, kind) for kind in kinds}


def _image_model(name: str) -> Built:
    """Build the first variant that runs: from small images up, with fewer blocks, then all."""
    import timm

    fixed = timm.get_pretrained_cfg(name).fixed_input_size
    for size, shorten in product((64, 84, 96, 128, 224, 256), (True, False)):
        try:
            with _Uninitialised():
                options = {"img_size": size} if fixed and size != 224 else {}
                model = timm.create_model(name, num_classes=CLASSES, **options)
            if shorten:
                _drop_repeated_blocks(model)
            x = torch.randn(EXAMPLES, 3, size, size)
            with torch.no_grad():
                if _randomised(model)(x[:1]).shape == (1, CLASSES):
                    return model, x
                return nn.Sequential(model, nn.Flatten(), nn.AdaptiveAvgPool1d(CLASSES)), x
        except Exception as error:
            failure = error
    raise failure


def _drop_repeated_blocks(model: nn.Module) -> None:
    """Of a run of blocks with the same shapes two stay, as some alternate; of large ones, one."""
    for stack in list(model.modules()):
        if not isinstance(stack, nn.Sequential | nn.ModuleList):
            continue
        shapes = [[weight.shape for weight in block.parameters()] for block in stack]
        for index in reversed(range(len(stack))):
            kept = 1 if sum(shape.numel() for shape in shapes[index]) > 500_000 else 2
            if len(shapes[index]) > 2 and shapes[:index][-kept:] == [shapes[index]] * kept:
                del stack[index]


def _text_model(kind: str) -> Built:
    import transformers

    config = _small_configuration(transformers.CONFIG_MAPPING[kind]())
    config.num_labels = CLASSES
    with _Uninitialised():
        model = transformers.AutoModelForSequenceClassification.from_config(config)
    weights = sum(weight.numel() for weight in model.parameters())
    if weights > _MOST_WEIGHTS:
        raise ValueError(f"it still has {weights:,} weights")
    lengths = torch.tensor([[TOKENS], [7], [10]])
    mask = (torch.arange(TOKENS) < lengths).long()
    tokens = torch.randint(4, _VOCABULARY, mask.shape).scatter(1, lengths - 1, 2) * mask
    argument = "inputs" if kind == "perceiver" else "input_ids"
    x = {argument: tokens, "attention_mask": mask}
    with torch.no_grad():
        _randomised(model)(**x)
    return model, x


def _small_configuration(default: "PreTrainedConfig") -> "PreTrainedConfig":
    """Make a configuration of the same kind, with every size that we know of shrunk."""
    held = default.to_dict()
    settings = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    for name in default.sub_configs:
        part = getattr(default, name, None)
        if hasattr(part, "to_dict"):
            settings[name] = _small_configuration(part).to_dict()
    settings |= {name: size for name, size in _SIZE_OF.items() if name in held}
    if {"head_dim", "qk_rope_head_dim"} <= held.keys():
        settings["head_dim"] = 8
    if "pad_index" in held:
        settings["pad_index"] = 0
    if "decoder_start_token_id" in held or default.is_encoder_decoder:
        settings["decoder_start_token_id"] = 0
    settings |= _ODD_CONFIGURATIONS.get(default.model_type, {})
    return type(default)(**{name: value for name, value in settings.items() if value is not None})


@torch.no_grad()
def _randomised(model: nn.Module) -> nn.Module:
    """Draw all weights anew. The usual starting values, like gains of zero, would hide faults."""
    for name, weight in model.named_parameters():
        if not weight.is_floating_point():
            continue
        if sum(size > 1 for size in weight.shape) > 1:
            weight.uniform_(-1, 1).mul_((3 * len(weight) / weight.numel()) ** 0.5)
        elif "bias" in name:
            weight.uniform_(-0.2, 0.2)
        else:
            weight.uniform_(0.5, 1.0)
    return model.eval()


class _Uninitialised(TorchFunctionMode):
    """Skips the filling of weights, most of which are about to be dropped."""

    def __torch_function__(
        self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        target = args[0] if args else kwargs.get("tensor")
        in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
        if in_place and isinstance(target, nn.Parameter):
            return target
        return func(*args, **kwargs)
