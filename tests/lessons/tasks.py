"""Tasks that a learner might put into lesson 12's your-task cell."""

# No metric, and a loss that falls to a millionth.
REGRESSION = """
x = torch.randn(600, 8, generator=torch.Generator().manual_seed(0))
rows = torch.utils.data.TensorDataset(x, x.sum(dim=1, keepdim=True))
train, val = torch.utils.data.random_split(rows, [500, 100], torch.Generator().manual_seed(0))
task = labkit.Task(model=lambda: nn.Linear(8, 1), train=train, val=val, loss=nn.MSELoss(),
                   optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.2))
"""

# No validation set; float64, dropout and BatchNorm; a frozen layer, and one that is never used.
AWKWARD = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.unused = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8)
        self.rest = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))

    def forward(self, x):
        return self.rest(self.frozen(x))


x = torch.randn(384, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
task = labkit.Task(lambda: Net().double(), torch.utils.data.TensorDataset(x, x[:, :3].argmax(1)), None,
                   nn.CrossEntropyLoss(), lambda parameters: torch.optim.AdamW(parameters, lr=0.01))
"""

SPARSE = "task = labkit.tasks.ratings(samples=1024, sparse=True)"
TEXT = "task = labkit.tasks.text(sentences=128, width=16, layers=1)"
CARTPOLE = "task = labkit.tasks.cartpole()"
