"""The PyTorch side of each workload, written as a user would write it."""

import itertools

import torch
import torch.nn.functional as F
import transformers
from torch import nn

VOCAB, WIDTH, HEADS, KV_HEADS, HIDDEN, LAYERS = 32000, 2048, 16, 4, 5632, 2
CACHE_LENGTH = 4096
ENCODER_WIDTH, ENCODER_HEADS, DROPOUT = 768, 12, 0.1
STAGES = ((64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2))
LEVELS, GROUPS = (64, 128, 256), 32
EXPERTS, CHOSEN, EXPERT_WIDTH, EXPERT_HIDDEN = 8, 2, 1024, 2048


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.LlamaConfig(
            vocab_size=VOCAB,
            hidden_size=WIDTH,
            intermediate_size=HIDDEN,
            num_hidden_layers=LAYERS,
            num_attention_heads=HEADS,
            num_key_value_heads=KV_HEADS,
        )
        self.lm = transformers.LlamaForCausalLM(config)

    def forward(self, ids):
        return self.lm(ids, labels=ids, use_cache=False).loss


class Decoder(Llama):
    """One token for each sequence, with transformers' static cache."""

    cache = None

    def forward(self, ids):
        self.cache = self.cache or transformers.StaticCache(self.lm.config, CACHE_LENGTH)
        return self.lm(ids, past_key_values=self.cache).logits[:, -1].argmax(-1, keepdim=True)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = ENCODER_WIDTH, ENCODER_HEADS, 4 * ENCODER_WIDTH
        layer = nn.TransformerEncoderLayer(*sizes, DROPOUT, "gelu", batch_first=True)
        self.embed, self.head = nn.Embedding(VOCAB, ENCODER_WIDTH), nn.Linear(ENCODER_WIDTH, 8)
        self.encoder = nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False)

    def forward(self, ids, is_padding, labels):
        x = self.encoder(self.embed(ids), src_key_padding_mask=is_padding)
        return F.cross_entropy(self.head(x[:, 0]).float(), labels)


def _conv_norm(inputs, outputs, size, stride):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class _BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.a, self.b = _conv_norm(inputs, outputs, 3, stride), _conv_norm(outputs, outputs, 3, 1)
        self.skip = _conv_norm(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.b(self.a(x).relu_()) + self.skip(x)).relu_()


class ResNet(nn.Module):
    """ResNet-10."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = _conv_norm(3, 64, 7, 2), nn.Linear(512, 1000)
        self.blocks = nn.Sequential(*(_BasicBlock(*stage) for stage in STAGES))

    def forward(self, images, labels):
        x = self.blocks(F.max_pool2d(self.stem(images).relu_(), 3, 2, 1))
        return F.cross_entropy(self.head(F.adaptive_avg_pool2d(x, 1).flatten(1)).float(), labels)


def _norm_conv(inputs, outputs):
    return nn.Sequential(
        nn.GroupNorm(GROUPS, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, 1, 1)
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        pairs = list(itertools.pairwise(LEVELS))
        self.first, self.last = nn.Conv2d(4, LEVELS[0], 3, 1, 1), _norm_conv(LEVELS[0], 4)
        self.down = nn.ModuleList(_norm_conv(outer, inner) for outer, inner in pairs)
        self.up = nn.ModuleList(_norm_conv(outer + inner, outer) for outer, inner in pairs[::-1])

    def forward(self, images, noise):
        x, skips = self.first(images), []
        for block in self.down:
            skips.append(x)
            x = block(F.avg_pool2d(x, 2))
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return F.mse_loss(self.last(x).float(), noise.float())


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(EXPERT_WIDTH, EXPERTS, bias=False)
        self.up = nn.Parameter(torch.empty(EXPERTS, EXPERT_WIDTH, 2 * EXPERT_HIDDEN))
        self.down = nn.Parameter(torch.empty(EXPERTS, EXPERT_HIDDEN, EXPERT_WIDTH))

    def forward(self, x):
        weights, experts = self.router(x).float().softmax(-1).topk(CHOSEN)
        experts, order = experts.flatten().sort()
        ends = (experts <= torch.arange(EXPERTS, device=x.device)[:, None]).sum(1).int()
        gate, up = torch._grouped_mm(x[order // CHOSEN], self.up, ends).chunk(2, -1)
        rows = torch._grouped_mm(F.silu(gate) * up, self.down, ends)[order.argsort()]
        mixed = (rows.unflatten(0, (-1, CHOSEN)) * weights.to(x.dtype)[..., None]).sum(1)
        return (x + mixed).float().square().mean()
