"""A GAN with a gradient penalty, in the style of older scripts for GPUs.

python -m lazytpu run examples/cuda/gan.py [STEPS]
"""

import sys

import numpy as np
import torch
from torch import nn
from torch.autograd import Variable

cuda = torch.cuda.is_available()
Tensor = torch.cuda.FloatTensor if cuda else torch.FloatTensor
random = np.random.default_rng(0)
torch.manual_seed(0)

generator = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(0.2, inplace=True), nn.Linear(16, 1))
criterion = nn.BCEWithLogitsLoss()
if cuda:
    generator.cuda()
    critic.cuda()
    criterion.cuda()
optimizer_g = torch.optim.Adam(generator.parameters(), lr=2e-3, betas=(0.5, 0.999))
optimizer_d = torch.optim.Adam(critic.parameters(), lr=2e-3, betas=(0.5, 0.999))

for step in range(int(sys.argv[1]) if sys.argv[1:] else 200):
    angles = torch.rand(32) * 2 * np.pi
    real = Variable(torch.stack([angles.cos(), angles.sin()], 1).type(Tensor), requires_grad=True)
    ones, zeros = Tensor(32, 1).fill_(1.0), Tensor(32, 1).fill_(0.0)
    fake = generator(Tensor(random.normal(0, 1, (32, 4))))

    optimizer_d.zero_grad()
    scores = critic(real)
    (slopes,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
    loss_d = criterion(scores, ones) + criterion(critic(fake.detach()), zeros)
    (loss_d + slopes.square().sum(1).mean()).backward()
    optimizer_d.step()

    optimizer_g.zero_grad()
    loss_g = criterion(critic(fake), ones)
    loss_g.backward()
    optimizer_g.step()
    print(f"step {step} critic's loss {loss_d.item():.5f} generator's loss {loss_g.item():.5f}")
