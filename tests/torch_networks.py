"""A ResNet-18 and a small GPT-2 with a key-value cache, for PyTorch to export."""

import torch
from torch import nn


def _conv(inputs, outputs, size, stride):
    norm = nn.BatchNorm2d(outputs)
    nn.init.uniform_(norm.running_var, 0.5, 1.5)
    nn.init.normal_(norm.running_mean, std=0.1)
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), norm)


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.main = nn.Sequential(
            _conv(inputs, outputs, 3, stride), nn.ReLU(), _conv(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Identity() if stride == 1 else _conv(inputs, outputs, 1, stride)

    def forward(self, x):
        return torch.relu(self.main(x) + self.shortcut(x))


def resnet18():
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        _conv(3, 64, 7, 2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        *map(Residual, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 1000),
    )


class Decoder(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.split, self.join = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x, keys, values, visible):
        batch, length, width = x.shape
        q, k, v = (
            part.view(batch, length, self.heads, width // self.heads).transpose(1, 2)
            for part in self.split(self.norm(x)).split(width, dim=2)
        )
        keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        seen = nn.functional.scaled_dot_product_attention(q, keys, values, visible)
        x = x + self.join(seen.transpose(1, 2).reshape(batch, length, width))
        return x + self.feed(x), keys, values


class GPT2(nn.Module):
    """The caches have the axes (layer, batch, head, position, depth)."""

    def __init__(self, words=211, width=64, heads=4, layers=2):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(128, width)
        self.layers = nn.ModuleList(Decoder(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def forward(self, ids, keys, values):
        past = keys.shape[3]
        places = torch.arange(past, past + ids.shape[1])
        visible = torch.arange(past + ids.shape[1]) <= places[:, None]
        x, caches = self.words(ids) + self.places(places), []
        for index, layer in enumerate(self.layers):
            x, *cache = layer(x, keys[index], values[index], visible)
            caches.append(cache)
        return self.norm(x) @ self.words.weight.T, *map(torch.stack, zip(*caches, strict=True))
