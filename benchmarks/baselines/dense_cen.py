"""CEN as the October 2021 version of the paper specifies it: a dense encoder and decoder."""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

_CHANNELS, _LATENT_SIZE, _ACTION_EMBEDDING_SIZE = 64, 32, 8
_ALPHA = 0.01


def _add_batch_norm_relu(layer: nn.Module) -> nn.Sequential:
    return nn.Sequential(layer, nn.BatchNorm2d(_CHANNELS), nn.ReLU())


class _ResidualBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _add_batch_norm_relu(nn.Conv2d(_CHANNELS, _CHANNELS, 3, padding=1)),
            nn.Conv2d(_CHANNELS, _CHANNELS, 1),
            nn.BatchNorm2d(_CHANNELS),
        )

    def forward(self, features: Tensor) -> Tensor:
        return torch.relu(features + self.body(features))


def _build_branch(input_size: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(input_size, _LATENT_SIZE),
        nn.ReLU(),
        nn.Linear(_LATENT_SIZE, _LATENT_SIZE),
        nn.ReLU(),
        nn.Linear(_LATENT_SIZE, _LATENT_SIZE),
    )


class DenseCen(nn.Module):
    """Predicts the effect as a single channel: the mean over RGB."""

    paper_threshold = 0.01

    def __init__(self, action_count: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            _add_batch_norm_relu(nn.Conv2d(3, _CHANNELS, 4, 2, 1)),
            _add_batch_norm_relu(nn.Conv2d(_CHANNELS, _CHANNELS, 4, 2, 1)),
            _ResidualBlock(),
            _ResidualBlock(),
            nn.Flatten(),
            nn.Linear(_CHANNELS * 16 * 16, _LATENT_SIZE),
        )
        self.action_embedding = nn.Embedding(action_count, _ACTION_EMBEDDING_SIZE)
        self.normal_branch = _build_branch(_LATENT_SIZE)
        self.controlled_branch = _build_branch(_LATENT_SIZE + _ACTION_EMBEDDING_SIZE)
        self.decoder = nn.Sequential(
            nn.Unflatten(1, (_LATENT_SIZE, 1, 1)),
            *(
                _add_batch_norm_relu(nn.ConvTranspose2d(in_channels, _CHANNELS, 4, 2, 1))
                for in_channels in [_LATENT_SIZE] + [_CHANNELS] * 4
            ),
            nn.ConvTranspose2d(_CHANNELS, 1, 4, 2, 1),
            nn.Tanh(),
        )

    def compute_loss(self, before: Tensor, actions: Tensor, after: Tensor) -> Tensor:
        """Return the loss of Eq. 6."""
        latent = self.encoder(before)
        latents = torch.cat([self.normal_branch(latent), self._encode_controlled(latent, actions)])
        normal, controlled = self.decoder(latents).float().chunk(2)
        perceived = (after - before).mean(1, keepdim=True)
        return mse_loss(controlled + normal, perceived) + _ALPHA * mse_loss(normal, perceived)

    def compute_saliency(self, before: Tensor, actions: Tensor, after: Tensor) -> Tensor:
        """Return the magnitude of the controlled effect, with shape (batch, 64, 64)."""
        effect: Tensor = self.decoder(self._encode_controlled(self.encoder(before), actions))
        return effect[:, 0].abs()

    def _encode_controlled(self, latent: Tensor, actions: Tensor) -> Tensor:
        code: Tensor = self.controlled_branch(
            torch.cat([latent, self.action_embedding(actions)], 1)
        )
        return code
