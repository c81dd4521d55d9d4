"""Small models whose graph the caller chooses."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from support.cases import DEPTH, WIDTH, direct

EXPERTS = 4


class Layer(nn.Module):
    def __init__(self, hidden: int = WIDTH) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.up(x).tanh())


class Stack(nn.Module):
    """Runs the layers that it is told to, between a stem and a head that the root owns."""

    def __init__(self, layer: Callable[[], nn.Module] = Layer) -> None:
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(layer() for _ in range(DEPTH))
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(
        self, x: Tensor, order: Iterable[int] = range(DEPTH), call: Callable = direct
    ) -> Tensor:
        x = self.stem(x)
        for index in order:
            x = call(self.layers[index], x)
        return self.head(x)


class Student(Stack):
    """Returns every hidden state. Only the second layer and the head are trainable."""

    def __init__(self) -> None:
        super().__init__()
        for module in (self.stem, self.layers[0], *self.layers[2:]):
            module.requires_grad_(False)

    def forward(self, x: Tensor) -> dict[str, Any]:
        hidden = [self.stem(x)]
        for layer in self.layers:
            hidden.append(layer(hidden[-1]))
        return {"logits": self.head(hidden[-1]), "hidden_states": tuple(hidden)}


class Branches(nn.Module):
    """A trunk, an optional vision tower before it, and a choice of heads after it."""

    def __init__(self) -> None:
        super().__init__()
        self.vision, self.trunk = Layer(12), Layer()
        self.heads = nn.ModuleList(nn.Linear(WIDTH, classes) for classes in (2, 4, 4, 6))

    def units(self) -> list[nn.Module]:
        return [self.vision, self.trunk, *self.heads]

    def forward(self, text: Tensor, image: Tensor | None = None, task: int = 0) -> Tensor:
        return self.heads[task](self.trunk(text if image is None else text + self.vision(image)))


class Mixture(nn.Module):
    """Sends each row to its best expert. An expert with no rows does not run."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.ModuleList(Layer() for _ in range(EXPERTS))

    def forward(self, x: Tensor) -> Tensor:
        weight, choice = self.router(x).softmax(dim=1).max(dim=1, keepdim=True)
        for index in choice.unique().tolist():
            rows = (choice == index).nonzero()[:, 0]
            x = x.index_copy(0, rows, weight[rows] * self.experts[index](x[rows]))
        return x
