"""Randomly initialised models from other libraries, imported only when a case is built."""

import torch

from tests.helpers.zoo.case import BATCH, CLASSES, case, inputs, with_head

VOCABULARY = 7


def _padded_text():
    mask = (torch.arange(5) < torch.tensor([[3], [5], [2], [4]])).long()
    return {"input_ids": torch.randint(1, VOCABULARY, mask.shape) * mask, "attention_mask": mask}


def _bert():
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=6,
        max_position_embeddings=5,
        type_vocab_size=1,
        num_labels=CLASSES,
        initializer_range=0.3,  # the default leaves early layers with gradients near zero
    )
    return BertForSequenceClassification(config)


@case(per_tensor=2)
def bert_with_attention_mask():
    return _bert(), _padded_text()


@case(per_tensor=2)
def gpt2_with_tied_head():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=3,
        n_embd=8,
        n_layer=1,
        n_head=2,
        n_inner=6,
        bos_token_id=0,
        eos_token_id=0,
        initializer_range=0.3,
    )
    return GPT2LMHeadModel(config), {"input_ids": torch.randint(VOCABULARY, (BATCH, 3))}


@case(per_tensor=3)
def peft_lora():
    """B starts at random: at its usual zero, the Jacobian in A would vanish."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["query", "value"], init_lora_weights=False)
    return get_peft_model(_bert(), config), _padded_text()


@case(per_tensor=2)
def timm_vision_transformer():
    from timm.models.vision_transformer import VisionTransformer

    model = VisionTransformer(
        img_size=4, patch_size=2, num_classes=CLASSES, embed_dim=8, depth=1, num_heads=2
    )
    return _louder(model), inputs(3, 4, 4)


@case(per_tensor=2)
def timm_convnext_stage():
    """Its LayerNorm2d subclasses LayerNorm, but normalises axis 1."""
    from timm.layers import LayerNorm2d
    from timm.models.convnext import ConvNeXtStage

    stage = ConvNeXtStage(3, 6, kernel_size=3, depth=1, norm_layer=LayerNorm2d, conv_mlp=True)
    model, x = with_head(inputs(3, 6, 4), stage)
    return _louder(model), x


@case(per_tensor=2)
def torchvision_swin():
    """The second block shifts its windows; both use `F.linear` on their Linear layers' weights."""
    from torchvision.models.swin_transformer import SwinTransformer

    model = SwinTransformer([2, 2], 8, [2], [2], [2, 2], mlp_ratio=1.0, num_classes=CLASSES)
    return _louder(model), inputs(3, 8, 8)


@torch.no_grad()
def _louder(model):
    """Add noise, as initial weights near zero would hide errors in the layers before them."""
    for parameter in model.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    return model
