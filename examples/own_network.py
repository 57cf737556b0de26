"""Train a PyTorch module of your own: a trunk with dropout, batch norm and an auxiliary loss."""

from torch import nn

import surefoot as sf


class Autoencoder(nn.Module):
    """Features from which the observation can be reconstructed."""

    def __init__(self, inputs=4, features=64):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(inputs, features), nn.BatchNorm1d(features), nn.Tanh(), nn.Dropout(0.05)
        )
        self.decoder = nn.Linear(features, inputs)

    def forward(self, observation):
        self.observation, self.features = observation, self.encoder(observation)
        return self.features

    def auxiliary_loss(self):
        """Called after `forward` in each gradient step, and added to the loss."""
        return 0.1 * nn.functional.mse_loss(self.decoder(self.features), self.observation)


network = sf.Modules(trunk=Autoencoder(), actor_layers=[64], critic_layers=[64])
sf.train("CartPole-v1", network=network, steps=12_000, out="runs/autoencoder", overwrite=True)

# The file holds the weights but not the code, so loading needs the modules again.
policy = sf.load("runs/autoencoder", network=sf.Modules(trunk=Autoencoder()))
score = sf.evaluate(policy, seed=100)
print(f"Return: {score.mean:.0f} ± {score.std:.0f}")
