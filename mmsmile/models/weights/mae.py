"""Reading of pretrained ViT and MAE weights, with the key names of timm and MAE's authors."""

import torch
from torch import Tensor

from mmsmile.models.weights.loading import rename_key
from mmsmile.models.weights.pretrained import read_pretrained_weights

# Convert the key names of the `transformers` package. Applied in order.
TRANSFORMERS_RENAME_RULES = (
    (r"^vit\.", ""),
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^encoder\.layer\.", "blocks."),
    (r"^layernorm\.", "norm."),
    (r"^decoder\.decoder_layers\.", "decoder_blocks."),
    (r"^decoder\.", ""),
    (r"\.attention\.output\.dense", ".attn.proj"),
    (r"\.attention\.attention\.", ".attn."),
    (r"\.intermediate\.dense", ".mlp.fc1"),
    (r"\.output\.dense", ".mlp.fc2"),
    (r"\.layernorm_before", ".norm1"),
    (r"\.layernorm_after", ".norm2"),
)


def read_mae_weights(source: str) -> dict[str, Tensor]:
    """Read ViT or MAE weights in the format of timm, MAE's authors or `transformers`.

    Args:
        source: Any source that `read_pretrained_weights` accepts.

    Returns:
        A state dict with MAE's key names, and with query, key and value fused into `qkv`.
    """
    weights = {
        rename_key(key, TRANSFORMERS_RENAME_RULES): value
        for key, value in read_pretrained_weights(source).items()
    }
    query_keys = [key for key in weights if ".attn.query." in key]
    for query_key in query_keys:
        projection_keys = [query_key.replace("query", name) for name in ("query", "key", "value")]
        if all(key in weights for key in projection_keys):
            projections = [weights.pop(key) for key in projection_keys]
            weights[query_key.replace("query", "qkv")] = torch.cat(projections)
    return weights
