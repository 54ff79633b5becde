"""A residual network with a data loader, a schedule, mixup and evaluation."""

import torch
import torch.nn as nn
import torch.nn.functional as F
from prelude import draw, initialise
from torch.utils.data import DataLoader, TensorDataset


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, padding=1, groups=outputs, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.skip = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        out = self.body(x)
        out += self.skip(x)
        return F.relu(out, inplace=True)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 5, padding=2)
        self.blocks = nn.Sequential(Block(8, 8, 1), Block(8, 16, 2))
        self.head = nn.Linear(16 * 2 * 2, 5)

    def forward(self, x):
        x = self.blocks(F.max_pool2d(self.stem(x), 2))
        x = F.adaptive_avg_pool2d(x, 2)
        return self.head(x.reshape(x.size(0), -1))


torch.backends.cudnn.benchmark = True
device = torch.device("cpu")
images = draw(48, 3, 16, 18)
labels = images[:, 0, :5].mean(dim=2).argmax(dim=1)
loader = DataLoader(TensorDataset(images, labels), batch_size=10)
model = initialise(Net()).to(device)
criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.9, weight_decay=1e-3, nesterov=True)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=3)

for _ in range(3):
    model.train()
    for x, y in loader:
        x, y = x.to(device, non_blocking=True), y.to(device)
        partner = torch.arange(len(x)).roll(1)
        scores = model(0.8 * x + 0.2 * x[partner].flip(-1))
        loss = 0.8 * criterion(scores, y) + 0.2 * criterion(scores, y[partner])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(loss.item())
    schedule.step()

    model.eval()
    with torch.no_grad():
        scores = model(images)
        _, best = scores.topk(2, 1, True, True)
        hits = best.t().eq(labels.view(1, -1).expand_as(best.t()))
        print(f"{F.cross_entropy(scores, labels):.6f}", hits.reshape(-1).float().sum(0).item())
