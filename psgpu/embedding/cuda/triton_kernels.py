"""Launches the kernels on a GPU, or on the CPU under Triton's interpreter.

A launch's size follows from the shapes of its tensors alone, so a CUDA graph can replay it for any batch.
"""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from psgpu.config.table_config import TableConfig
from psgpu.embedding.backend import Cache, Kernels, Routing
from psgpu.embedding.cuda import triton_sums, triton_update
from psgpu.native.threads import ONE_THREAD, Threads
from psgpu.table.layout import SLOT

# A fused multiply-add rounds differently, and could give embedx to other rows than the CPU does.
LAUNCH_OPTIONS = {"enable_fp_fusion": False}

_WARP_THREADS = 32
_THREADS = 4 * _WARP_THREADS  # in a program, by Triton's default
_MOST_THREADS = 512
_MOST_REGISTERS = 65536 // _MOST_THREADS  # of a thread; a multiprocessor has 65,536
_VECTOR_WORDS = 4  # the most that one instruction loads or stores


class TritonKernels(Kernels):
    def __init__(self, table: TableConfig, seed: int, device: torch.device, threads: Threads = ONE_THREAD) -> None:
        super().__init__(table, seed, device, threads)
        self._seed = torch.tensor([seed], dtype=torch.int64, device=device)

    def buffer(self, name: str, *shape: int) -> Tensor:
        """A new tensor each time. Torch's allocator reuses the memory, and knows which stream or graph holds it."""
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def gather(self, cache: Cache, targets: Tensor, out: Tensor) -> None:
        layout = self.layout
        count, width = out.shape
        count_columns = width - layout.width
        self._launch_over_pieces(
            triton_sums.gather,
            count,
            width,
            arguments=(cache.rows, self._row_counts(cache), targets, out),
            first_word=layout.weights - count_columns,
            WORDS=layout.words,
            COUNT_WORDS=layout.count_words,
            WEIGHTS=layout.weights,
            COUNTS=count_columns,
        )

    def pool(self, weights: Tensor, routing: Routing, out: Tensor) -> None:
        one_key_each = len(routing.offsets) == 0
        offsets = routing.inverse if one_key_each else routing.offsets  # an empty tensor has no address to pass
        self._launch_over_pieces(
            triton_sums.pool,
            count=routing.bags,
            width=weights.shape[1],
            arguments=(weights, routing.inverse, offsets, routing.factors, out),
            ONE_KEY_EACH=one_key_each,
            COUNTS=weights.shape[1] - self.layout.width,
        )

    def merge(self, grads: Tensor, routing: Routing, out: Tensor) -> None:
        self._merge(grads, routing, out)

    def merge_counts(self, counts: Tensor, routing: Routing, out: Tensor) -> None:
        """Merge the `counts` [bags, 3] of each distinct row's bags: sum show and click, and take the smallest slot."""
        assert routing.segments is not None
        unweighted = routing._replace(segments=routing.segments._replace(factors=None))
        self._merge(counts, unweighted, out, min_column=SLOT)

    def update(
        self, cache: Cache, targets: Tensor, counts: Tensor, grads: Tensor, routing: Routing, scale: Tensor, bad: Tensor
    ) -> None:
        layout = self.layout
        self._count_step()
        # Merging waits on memory and wants many threads at once, which the registers of the rules would not allow.
        merged = self.buffer("merged", routing.distinct, layout.width)
        self._merge(grads, routing, merged, bad=bad)

        arguments = (targets, merged, counts, scale, bad, self.settings, cache.rows, self._row_counts(cache))
        self._update_heads(len(targets), arguments)
        if layout.embedx_dim:
            self._update_embedx(len(targets), (*arguments, cache.keys, self._seed))

    def launch(self, kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
        kernel[(programs,)](*arguments, **constants, **LAUNCH_OPTIONS)

    def _launch_over_pieces(
        self, kernel: Any, count: int, width: int, arguments: tuple[Any, ...], first_word: int = 0, **constants: Any
    ) -> None:
        """Launch `kernel(count, *arguments)` for an output [count, width]. It reads rows from `first_word` on."""
        vector = math.gcd(_VECTOR_WORDS, width, first_word)
        words = _THREADS * _words_per_thread(vector)
        programs = triton.cdiv(count * width, words)
        pieces = words // vector
        self.launch(kernel, programs, count, *arguments, **constants, WIDTH=width, PIECES=pieces, VECTOR=vector)

    def _update_heads(self, count: int, arguments: tuple[Tensor, ...]) -> None:
        layout = self.layout
        self.launch(
            triton_update.update_heads,
            triton.cdiv(count, _THREADS),
            count,
            *arguments,
            WORDS=layout.words,
            COUNT_WORDS=layout.count_words,
            WIDTH=layout.width,
            SLOT=layout.slot,
            EMBED_DIM=layout.embed_dim,
            RULE=layout.embed_rule,
            WEIGHTS=layout.weights,
            STATE=layout.embed_state,
            ROWS=_THREADS,
        )

    def _update_embedx(self, count: int, arguments: tuple[Tensor, ...]) -> None:
        layout = self.layout
        # Vectors begin at embed_w. Without them the tile leaves it out, so that 8 weights take 8 columns and not 16.
        vector = math.gcd(_VECTOR_WORDS, layout.width, layout.weights)
        lead = layout.embed_dim if vector > 1 else 0
        columns = triton.next_power_of_2(lead + layout.embedx_dim)
        words = _words_per_thread(vector)
        threads = min(max(_THREADS, columns // words), _MOST_THREADS)
        rows = max(1, threads * words // columns)
        self.launch(
            triton_update.update_embedx,
            triton.cdiv(count, rows),
            count,
            *arguments,
            WORDS=layout.words,
            COUNT_WORDS=layout.count_words,
            WIDTH=layout.width,
            HAS_EMBEDX=layout.has_embedx,
            N=layout.embedx_dim,
            RULE=layout.embedx_rule,
            WEIGHTS=layout.embedx,
            STATE=layout.embedx_state,
            END=layout.end,
            LEAD=lead,
            ROWS=rows,
            COLUMNS=columns,
            num_warps=threads // _WARP_THREADS,
            maxnreg=_MOST_REGISTERS,  # without a limit, ptxas sets itself a lower one and may spill to meet it
        )

    def _row_counts(self, cache: Cache) -> Tensor:
        return cache.rows.view(torch.float64) if self.layout.count_words == 2 else cache.rows

    def _merge(
        self, values: Tensor, routing: Routing, out: Tensor, min_column: int | None = None, bad: Tensor | None = None
    ) -> None:
        """Sum the chunks level by level, and then the segments. A sum that is not finite makes `bad` NaN."""
        segments = routing.segments
        assert segments is not None, "the routing was made on the host"
        occurrences = len(segments.terms)
        distinct, width = out.shape
        chunks = self.buffer("chunks", 2 * segments.chunks(level=1), width)
        for level in range(1, segments.levels + 1):
            self._launch_over_pieces(
                triton_sums.sum_chunks,
                count=segments.chunks(level),
                width=width,
                arguments=(
                    values,
                    chunks,
                    segments.terms,
                    segments.factors,
                    segments.rows,
                    segments.starts,
                    occurrences,
                    distinct,
                    level,
                ),
                MIN_COLUMN=min_column,
            )
        flag = out if bad is None else bad  # without FLAGS_BAD, any tensor will do
        self._launch_over_pieces(
            triton_sums.sum_segments,
            count=distinct,
            width=width,
            arguments=(values, chunks, segments.terms, segments.factors, segments.starts, occurrences, out, flag),
            FLAGS_BAD=bad is not None,
            MIN_COLUMN=min_column,
        )


def _words_per_thread(vector: int) -> int:
    """One vector, or two single words. Each further address costs registers, and so threads that run at once."""
    return max(2, vector)
