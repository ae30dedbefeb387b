"""SAM 2.1 tiny for still images (Ravi et al., 2024): timm's Hiera encoder, a prompt encoder and a mask decoder.

transformers has the whole model, but cannot be a requirement, because it breaks the import of mmpretrain 1.2. The
tests compare the two. Submodules have the names that they have in the published weights.

Shapes: N images or crops; P prompts; K points a prompt; h, w rows and columns of the feature map at stride 16.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear, scaled_dot_product_attention

EMBED_DIM = 256
HEAD_COUNT = 8
MASK_COUNT = 4
CELL_CHANNELS = (16 * 32, 4 * 64, EMBED_DIM)  # Of strides 4, 8 and 16, for one cell at stride 16.
PADDING_LOGIT = -1e4
STABILITY_DELTA = 0.05
STABILITY_THRESHOLD = 0.98

# The labels of prompt points, which index `point_embed`.
FOREGROUND = 1
TOP_LEFT = 2
BOTTOM_RIGHT = 3

CHECKPOINT_PREFIXES = {
    "vision_encoder.backbone.": "hiera.",
    "vision_encoder.neck.convs.": "neck.",
    "mask_decoder.transformer.": "",
    "mask_decoder.": "",
    "prompt_encoder.shared_embedding.": "",
    "prompt_encoder.": "",
}
TIMM_NAMES = {"layer_norm": "norm", "proj_in": "fc1", "proj_out": "fc2", "projection": "proj"}


class Crops(NamedTuple):
    """Parts of encoded images, padded to one size. Padding does not change the masks.

    Attributes:
        cells: ``(N, h, w, C)`` from :func:`pack_cells`.
        centres: ``(N, h, w, 2)`` x and y of the cells, as fractions of the image size.
        is_padding: ``(N, h, w)``.
    """

    cells: Tensor
    centres: Tensor
    is_padding: Tensor


class Sam(nn.Module):
    positional_embedding: Tensor

    def __init__(self) -> None:
        import timm

        super().__init__()
        self.hiera = timm.create_model("sam2_hiera_tiny", num_classes=0)
        self.hiera.head = nn.Identity()
        self.neck = nn.ModuleList(nn.Conv2d(channels, EMBED_DIM, 1) for channels in (768, 384, 192, 96))
        self.conv_s0 = nn.Conv2d(EMBED_DIM, 32, 1)
        self.conv_s1 = nn.Conv2d(EMBED_DIM, 64, 1)
        self.no_memory_embedding = nn.Parameter(torch.zeros(1, 1, EMBED_DIM))
        self.register_buffer("positional_embedding", torch.zeros(2, EMBED_DIM // 2))
        self.no_mask_embed = nn.Embedding(1, EMBED_DIM)
        self.not_a_point_embed = nn.Embedding(1, EMBED_DIM)
        self.point_embed = nn.Embedding(4, EMBED_DIM)
        self.obj_score_token = nn.Embedding(1, EMBED_DIM)
        self.iou_token = nn.Embedding(1, EMBED_DIM)
        self.mask_tokens = nn.Embedding(MASK_COUNT, EMBED_DIM)
        self.layers = nn.ModuleList([_TwoWayBlock(is_first=True), _TwoWayBlock(is_first=False)])
        self.final_attn_token_to_image = _Attention(EMBED_DIM // 2)
        self.layer_norm_final_attn = nn.LayerNorm(EMBED_DIM)
        self.upscale_conv1 = nn.ConvTranspose2d(EMBED_DIM, 64, 2, 2)
        self.upscale_conv2 = nn.ConvTranspose2d(64, 32, 2, 2)
        self.upscale_layer_norm = nn.LayerNorm(64, eps=1e-6)
        self.output_hypernetworks_mlps = nn.ModuleList(_Mlp(EMBED_DIM, 32, layer_count=3) for _ in range(MASK_COUNT))
        self.iou_prediction_head = _Mlp(EMBED_DIM, MASK_COUNT, layer_count=3)

    @classmethod
    def from_checkpoint(cls, weights: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype) -> "Sam":
        """Build the network from the weights of ``facebook/sam2.1-hiera-tiny``. Those for video are not used."""
        with torch.random.fork_rng(devices=[]):
            network = cls().eval()
        state = {_convert_parameter_name(name): value for name, value in weights.items()}
        network.load_state_dict({name: state[name] for name in network.state_dict()})
        float32_frequencies = network.positional_embedding.to(device)
        network.to(device, dtype).positional_embedding = float32_frequencies
        for block in network.hiera.blocks:  # On a CPU in bfloat16, matrix products are faster than the fused kernel.
            block.attn.fused_attn &= dtype != torch.bfloat16
        return network

    def encode_images(self, images: Tensor) -> list[Tensor]:
        """Return the channels-last feature maps of normalised ``(N, 3, H, W)`` images, at strides 4, 8 and 16."""
        stages = self.hiera.forward_intermediates(images, intermediates_only=True)
        stride4, stride8, stride16, stride32 = (stage.permute(0, 2, 3, 1) for stage in stages)
        top_down = _apply_pointwise(stride32, self.neck[0]).repeat_interleave(2, 1).repeat_interleave(2, 2)
        return [
            _apply_pointwise(stride4, self.neck[3], self.conv_s0),
            _apply_pointwise(stride8, self.neck[2], self.conv_s1),
            _apply_pointwise(stride16, self.neck[1]) + top_down + self.no_memory_embedding + self.no_mask_embed.weight,
        ]

    def decode_masks(
        self, crops: Crops, crop_indices: Tensor, points: Tensor, point_labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return ``(P, 4, 4h, 4w)`` mask logits and their ``(P, 4)`` predicted IoUs.

        The first mask of a prompt is SAM's single-mask output, and the other three are its multimask outputs.

        Args:
            crops: The regions to decode.
            crop_indices: ``(P,)`` the crop of each prompt.
            points: ``(P, K, 2)`` in the units of ``crops.centres``.
            point_labels: ``(K,)`` such as ``TOP_LEFT``.
        """
        stride4, stride8, cells = (part[crop_indices] for part in crops.cells.flatten(1, 2).split(CELL_CHANNELS, 2))
        cell_encoding = self._encode_positions(crops.centres.flatten(1, 2))[crop_indices]
        is_padding = crops.is_padding.flatten(1)[crop_indices]
        tokens = token_encoding = self._embed_prompts(points, point_labels)
        for block in self.layers:
            tokens, cells = block(tokens, cells, token_encoding, cell_encoding, is_padding)
        update = self.final_attn_token_to_image.attend_to_cells(
            tokens + token_encoding, cells + cell_encoding, cells, is_padding
        )
        _, iou_token, *mask_tokens = self.layer_norm_final_attn(tokens + update)[:, : 2 + MASK_COUNT].unbind(1)

        cells = _apply_transposed(cells, self.upscale_conv1)
        cells = gelu(self.upscale_layer_norm(cells + stride8.reshape_as(cells)))
        cells = _apply_transposed(cells, self.upscale_conv2)
        cells = gelu(cells + stride4.reshape_as(cells))
        filters = [mlp(token) for mlp, token in zip(self.output_hypernetworks_mlps, mask_tokens, strict=True)]
        logits = (torch.stack(filters, 1) @ cells.mT).float().unflatten(2, (-1, 16))
        logits = _unpack_logits(
            logits.masked_fill_(is_padding[:, None, :, None], PADDING_LOGIT), *crops.cells.shape[1:3]
        )
        return _replace_unstable_masks(logits, self.iou_prediction_head(iou_token).float().sigmoid())

    def _embed_prompts(self, points: Tensor, point_labels: Tensor) -> Tensor:
        """Return the output tokens, then the tokens of the points, then exactly one padding token."""
        outputs = torch.cat([self.obj_score_token.weight, self.iou_token.weight, self.mask_tokens.weight])
        point_tokens = self._encode_positions(points) + self.point_embed(point_labels)
        padding = self.not_a_point_embed.weight
        return torch.cat([outputs.expand(len(points), -1, -1), point_tokens, padding.expand(len(points), -1, -1)], 1)

    def _encode_positions(self, positions: Tensor) -> Tensor:
        angles = (2 * math.pi * (2 * positions - 1)[..., None] * self.positional_embedding).sum(-2)
        return torch.cat([angles.sin(), angles.cos()], -1).to(self.iou_token.weight.dtype)


class _TwoWayBlock(nn.Module):
    def __init__(self, is_first: bool) -> None:
        super().__init__()
        self.is_first = is_first
        self.self_attn = _Attention(EMBED_DIM)
        self.cross_attn_token_to_image = _Attention(EMBED_DIM // 2)
        self.cross_attn_image_to_token = _Attention(EMBED_DIM // 2)
        self.mlp = _Mlp(8 * EMBED_DIM, EMBED_DIM, layer_count=2)
        self.layer_norm1 = nn.LayerNorm(EMBED_DIM)
        self.layer_norm2 = nn.LayerNorm(EMBED_DIM)
        self.layer_norm3 = nn.LayerNorm(EMBED_DIM)
        self.layer_norm4 = nn.LayerNorm(EMBED_DIM)

    def forward(
        self, tokens: Tensor, cells: Tensor, token_encoding: Tensor, cell_encoding: Tensor, is_padding: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.is_first:
            tokens = self.self_attn(tokens, tokens, tokens)
        else:
            queries = tokens + token_encoding
            tokens = tokens + self.self_attn(queries, queries, tokens)
        tokens = self.layer_norm1(tokens)
        encoded_cells = cells + cell_encoding
        update = self.cross_attn_token_to_image.attend_to_cells(
            tokens + token_encoding, encoded_cells, cells, is_padding
        )
        tokens = self.layer_norm2(tokens + update)
        tokens = self.layer_norm3(tokens + self.mlp(tokens))
        update = self.cross_attn_image_to_token.attend_to_tokens(encoded_cells, tokens + token_encoding, tokens)
        return tokens, self.layer_norm4(update.add_(cells))


class _Attention(nn.Module):
    """Multi-head attention.

    The two ``attend_to`` methods equal ``forward``. They fold the projections of the many cells into the few tokens,
    which is faster.
    """

    def __init__(self, inner_dim: int) -> None:
        super().__init__()
        self.scale = (inner_dim / HEAD_COUNT) ** -0.5
        self.q_proj = nn.Linear(EMBED_DIM, inner_dim)
        self.k_proj = nn.Linear(EMBED_DIM, inner_dim)
        self.v_proj = nn.Linear(EMBED_DIM, inner_dim)
        self.o_proj = nn.Linear(inner_dim, EMBED_DIM)

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        queries, keys, values = map(_split_heads, (self.q_proj(queries), self.k_proj(keys), self.v_proj(values)))
        return self.o_proj(scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2))

    def attend_to_cells(self, queries: Tensor, keys: Tensor, values: Tensor, is_padding: Tensor) -> Tensor:
        queries = _split_heads(self.q_proj(queries)) @ _split_weight(self.k_proj.weight) * self.scale
        attention = (queries.flatten(1, 2) @ keys.mT).masked_fill_(is_padding[:, None], -math.inf).softmax(2)
        pooled = (attention @ values).unflatten(1, (HEAD_COUNT, -1))
        heads = pooled @ _split_weight(self.v_proj.weight).mT
        return self.o_proj(heads.transpose(1, 2).flatten(2) + self.v_proj.bias)

    def attend_to_tokens(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        keys = _split_heads(self.k_proj(keys)) * self.scale
        logits = (keys @ _split_weight(self.q_proj.weight)).flatten(1, 2) @ queries.mT
        attention = (logits.unflatten(1, (HEAD_COUNT, -1)) + keys @ _split_weight(self.q_proj.bias[:, None])).softmax(2)
        values = _split_heads(self.v_proj(values)) @ _split_weight(self.o_proj.weight.T) + self.o_proj.bias / HEAD_COUNT
        return attention.flatten(1, 2).mT @ values.flatten(1, 2)


class _Mlp(nn.Module):
    def __init__(self, hidden_dim: int, output_dim: int, layer_count: int) -> None:
        super().__init__()
        self.proj_in = nn.Linear(EMBED_DIM, hidden_dim)
        self.layers = nn.ModuleList(nn.Linear(hidden_dim, hidden_dim) for _ in range(layer_count - 2))
        self.proj_out = nn.Linear(hidden_dim, output_dim)

    def forward(self, values: Tensor) -> Tensor:
        for layer in (self.proj_in, *self.layers):
            values = layer(values).relu()
        return self.proj_out(values)


def pack_cells(feature_maps: Sequence[Tensor]) -> Tensor:
    """Rearrange one image's three maps as ``(h, w, C)``, so that one slice crops all of them.

    A cell has its 2 x 2 children at stride 8 in row-major order, and each child has its own at stride 4 likewise.
    """
    stride4, stride8, stride16 = feature_maps
    height, width, _ = stride16.shape
    grandchildren = stride4.view(height, 2, 2, width, 2, 2, -1).permute(0, 3, 1, 4, 2, 5, 6)
    children = stride8.view(height, 2, width, 2, -1).transpose(1, 2)
    return torch.cat([grandchildren.flatten(2), children.flatten(2), stride16], 2)


def _unpack_logits(logits: Tensor, height: int, width: int) -> Tensor:
    """Rearrange ``(P, 4, 16 h w)`` logits, in the order of :func:`pack_cells`, as ``(P, 4, 4h, 4w)``."""
    nested = logits.reshape(-1, height, width, 2, 2, 2, 2).permute(0, 1, 3, 5, 2, 4, 6)
    return nested.reshape(-1, MASK_COUNT, 4 * height, 4 * width)


def compute_stability(logits: Tensor, delta: float) -> Tensor:
    """Return the IoU of the masks at the thresholds ``delta`` and ``-delta``, for ``(..., h, w)`` logits."""
    inner_area = (logits > delta).sum((-2, -1))
    outer_area = (logits > -delta).sum((-2, -1))
    return torch.where(outer_area > 0, inner_area / outer_area, 1.0)


def _replace_unstable_masks(logits: Tensor, ious: Tensor) -> tuple[Tensor, Tensor]:
    """Replace an unstable single-mask output by the multimask output with the highest predicted IoU."""
    is_stable = compute_stability(logits[:, 0], STABILITY_DELTA) >= STABILITY_THRESHOLD
    selected = torch.where(is_stable, 0, 1 + ious[:, 1:].argmax(1))
    prompts = torch.arange(len(logits), device=logits.device)
    logits[:, 0] = logits[prompts, selected]
    ious[:, 0] = ious[prompts, selected]
    return logits, ious


def _apply_pointwise(cells: Tensor, *convolutions: nn.Module) -> Tensor:
    """Apply consecutive 1 x 1 convolutions to ``(..., C)`` cells as one matrix product."""
    (weight, bias), *later_layers = (convolution.parameters() for convolution in convolutions)
    matrix = weight.flatten(1)
    offset: Tensor = bias
    for weight, bias in later_layers:
        matrix = weight.flatten(1) @ matrix
        offset = weight.flatten(1) @ offset + bias
    return linear(cells, matrix, offset)


def _apply_transposed(cells: Tensor, convolution: nn.ConvTranspose2d) -> Tensor:
    """Map ``(P, M, C)`` cells to their ``(P, 4 M, C')`` children by a matrix product, which compiles no kernel."""
    children = cells @ convolution.weight.permute(0, 2, 3, 1).flatten(1)
    return children.view(len(cells), -1, convolution.out_channels) + cast(Tensor, convolution.bias)


def _split_heads(values: Tensor) -> Tensor:
    return values.unflatten(2, (HEAD_COUNT, -1)).transpose(1, 2)


def _split_weight(weight: Tensor) -> Tensor:
    return weight.unflatten(0, (HEAD_COUNT, -1))


def _convert_parameter_name(name: str) -> str:
    prefix = next((prefix for prefix in CHECKPOINT_PREFIXES if name.startswith(prefix)), "")
    name = CHECKPOINT_PREFIXES.get(prefix, "") + name.removeprefix(prefix)
    if name.startswith("hiera."):
        for checkpoint_name, timm_name in TIMM_NAMES.items():
            name = name.replace(checkpoint_name, timm_name)
    return name
