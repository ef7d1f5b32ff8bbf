"""What the architectures that read their instruction with BERT share: a KV cache of the words."""

from abc import abstractmethod

from torch import Tensor, nn

from vlnse.ensemble.spec import Ragged
from vlnse.models.blocks import Attention, BertConfig, Context, Grid, attention_bias, pack
from vlnse.models.policy import Policy, Tensors
from vlnse.world.observation import Packing


class BertPolicy(Policy):
    """Its `encode` gives a memory of "words" (B, L, H) and "is_word" (B, L)."""

    config: BertConfig

    @property
    @abstractmethod
    def word_readers(self) -> list[Attention]:
        """The attentions that look at the words, one for each layer of a step."""

    @property
    def ragged(self) -> dict[str, Ragged]:
        cached = [f"{kind}.{layer}" for layer in range(len(self.word_readers)) for kind in ("keys", "values")]
        return dict.fromkeys(["words", "is_word"], Ragged(axis=1, length="tokens")) | dict.fromkeys(
            cached, Ragged(axis=2, length="tokens")
        )

    def project(self, memory: Tensors, packing: Packing[Tensor]) -> Tensors:
        rows = pack(memory["words"], packing)
        grid = Grid.of(packing, self.config.heads)
        memory = dict(memory)
        for layer, reader in enumerate(self.word_readers):
            memory[f"keys.{layer}"], memory[f"values.{layer}"] = reader.keys_values(
                self.words_for(layer, rows, grid), grid
            )
        return memory

    def words_for(self, layer: int, rows: Tensor, grid: Grid) -> Tensor:
        """What one of the `word_readers` looks at, from the packed words."""
        return rows

    def words(self, memory: Tensors) -> list[Context]:
        bias = attention_bias(memory["is_word"])
        layers = range(len(self.word_readers))
        return [Context(memory[f"keys.{layer}"], memory[f"values.{layer}"], bias) for layer in layers]

    def initialise(self) -> None:
        """BERT's initialisation, scaled for narrower models so that their signals are as strong."""
        spread = 0.02 * (768 / self.config.hidden) ** 0.5
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=spread)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)


def state_scores(scores: Tensor) -> Tensor:
    """(B, heads, rows, W) to the first row's (B, W), averaged over heads."""
    return scores[:, :, 0].mean(1)
