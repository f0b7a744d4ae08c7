"""The collective step of an MoE layer: dispatch, this rank's experts, combine."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from tokenferry import Batch, Exchange, dequantize
from tokenferry._errors import format_abort_reason
from tokenferry._interop.payload import Quantize
from tokenferry.transformers._architecture import Architecture
from tokenferry.transformers._placement import Placement

ExpertFunction = Callable[[torch.Tensor, list[int], torch.Tensor], None]
Tokens = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""Hidden states [T, H], expert ids [T, K] and routing weights [T, K]."""


def dequantize_rows(batch: Batch, dtype: torch.dtype) -> torch.Tensor:
    rows: torch.Tensor = batch.rows if batch.scales is None else dequantize(batch.rows, batch.scales, dtype)
    return rows


class ExpertLayers:
    """This rank's experts of all layers, and the exchange that the layers share."""

    def __init__(
        self,
        exchange: Exchange,
        architecture: Architecture,
        placement: Placement,
        experts: Sequence[ExpertFunction],
        quantize: Quantize,
    ) -> None:
        self._quantize = quantize
        self.incomplete_token_count = 0
        self.exchange, self._experts = exchange, list(experts)
        self._dtype, self._device = architecture.dtype, torch.device(exchange.device)
        self._physical_ids = placement.make_physical_ids(self._device)
        self._local_expert_ids = [
            placement.get_local_experts(exchange.group.rank, layer) for layer in range(len(experts))
        ]
        self._empty_tokens: Tokens = (
            torch.empty(0, architecture.hidden, dtype=self._dtype, device=self._device),
            torch.empty(0, architecture.topk, dtype=torch.int64, device=self._device),
            torch.empty(0, architecture.topk, dtype=torch.float32, device=self._device),
        )
        self.row_counts = np.zeros(placement.owners.shape, np.int64)
        """[layers, experts]: the rows that each local expert has processed; 0 for other ranks' experts."""

    def split_tokens(
        self, layer: int, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> list[Tokens]:
        """Local. Splits the tokens into chunks of at most `max_tokens`. An error here affects no peer."""
        if torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad):
            raise RuntimeError(
                "a gradient cannot pass through expert-parallel layers: call the model under "
                "torch.no_grad(), or load it with trainable=True"
            )
        if x.device != self._device:
            raise ValueError(
                f"the model is on {x.device}, but its experts are on {self._device}: "
                "pass device= to from_pretrained instead of moving the model"
            )
        tokens = (
            x.to(self._dtype),
            ids if self._physical_ids is None else self._physical_ids[layer][ids],
            weights,
        )
        if len(x) <= self.exchange.max_tokens:
            return [tokens]
        chunk_count = -(-len(x) // self.exchange.max_tokens)
        return list(zip(*(tensor.tensor_split(chunk_count) for tensor in tokens), strict=True))

    def run_layer(self, layer: int, round_count: int, chunks: Sequence[Tokens]) -> list[torch.Tensor]:
        """Collective. Runs `round_count` rounds, padding with empty chunks. Returns `chunks`' outputs."""
        padded = [*chunks, *[self._empty_tokens] * (round_count - len(chunks))]
        # The batch includes other ranks' rows, so this rank's autocast state must not apply.
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            return [self._run_round(layer, tokens) for tokens in padded][: len(chunks)]

    def _run_round(self, layer: int, tokens: Tokens) -> torch.Tensor:
        batch = self.exchange.dispatch(*tokens, self._quantize)
        try:
            expert_ids = self._local_expert_ids[layer]
            counts = batch.tokens_per_expert.tolist()[: len(expert_ids)]
            self.row_counts[layer, expert_ids] += np.array(counts, np.int64)
            out = self.exchange.empty_like(batch)
            self._experts[layer](dequantize_rows(batch, self._dtype), counts, out)
        except Exception as error:
            self.exchange.refuse(format_abort_reason(error))
            raise
        result: torch.Tensor = self.exchange.combine(out, batch)
        if (incomplete := batch.incomplete) is not None:
            self.incomplete_token_count += int(incomplete.sum())
        return result

    def close(self) -> None:
        self.exchange.close()
        self._experts = []
