"""The built-in models as PyTorch has them, and some others to export.

torchvision and transformers are imported where they are used, or they would count in the memory of every model.
"""

import torch
from torch import nn
from torch.nn import functional as F


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    )


def cnn() -> nn.Module:
    stages = [[nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)] for a, b in ((1, 32), (32, 64))]
    return nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(), nn.Linear(128, 10))


def normed(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(normed(inputs, outputs, 3, stride), nn.ReLU(), normed(outputs, outputs))
        self.skip = normed(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.body(x) + self.skip(x)).relu()


def resnet() -> nn.Module:
    blocks = Block(16, 16), Block(16, 32), Block(32, 64)
    return nn.Sequential(normed(1, 16), nn.ReLU(), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


class Layer(nn.Module):
    def __init__(self, width: int, head: int) -> None:
        super().__init__()
        self.heads = (3, width // head, head)
        self.norm1, self.qkv, self.mix = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width, bias=False),
            nn.Linear(width, width),
        )
        self.norm2, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, self.heads).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh"))


class Gpt(nn.Module):
    def __init__(
        self, tokens: int = 256, positions: int = 64, width: int = 128, depth: int = 4, head: int = 32
    ) -> None:
        super().__init__()
        self.token, self.position = nn.Embedding(tokens, width), nn.Parameter(torch.randn(positions, width) / 50)
        self.blocks = nn.Sequential(*(Layer(width, head) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, tokens)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.blocks(self.token(x) + self.position)))


def odd() -> nn.Module:
    """No size of it is a multiple of a vector or a tile."""
    stages = normed(3, 23), nn.ReLU(), nn.MaxPool2d(3, 2), normed(23, 45, 5), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(45 * 7 * 7, 117), nn.ReLU(), nn.Linear(117, 11))


def resnet50() -> nn.Module:
    import torchvision

    return torchvision.models.resnet50()


def mobilenet() -> nn.Module:
    import torchvision

    return torchvision.models.mobilenet_v2(num_classes=10, dropout=0.0)


def vit() -> nn.Module:
    """ViT-S/16."""
    import torchvision

    sizes = {"num_layers": 12, "num_heads": 6, "hidden_dim": 384, "mlp_dim": 1536}
    model = torchvision.models.VisionTransformer(image_size=224, patch_size=16, **sizes)
    nn.init.normal_(model.heads.head.weight, std=0.02)
    return model


class Smol(nn.Module):
    NAME = "HuggingFaceTB/SmolLM2-135M"

    def __init__(self) -> None:
        import transformers

        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(self.NAME, dtype=torch.float32)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x, use_cache=False).logits
