"""Every op in float32, on fully expanded weights."""

from collections.abc import Callable, Sequence

import numpy as np

from shardline.kernels.backend import Activation, DeltaRule, Forward, Norm, Rope, Router, Scan
from shardline.kernels.batch import (
    LAST_SAMPLE,
    NO_TOKEN,
    PAGE_TOKENS,
    Batch,
    Floats,
    Limits,
    Outputs,
)
from shardline.kernels.caches import CacheSizes, ring_pages
from shardline.kernels.reference import sampling
from shardline.kernels.reference.caches import Caches
from shardline.kernels.reference.functions import (
    Array,
    activate,
    journaled,
    rounded,
    sharpen,
    sigmoid,
    silu,
    slot_state,
    softmax,
    spread,
    turn,
    unit,
)
from shardline.kernels.reference.values import Frame, Matrix, Pages
from shardline.kernels.weight import Weight

Picks = tuple[Array, Array]  # experts and their weights


class ReferenceBackend:
    def __init__(self, limits: Limits, hidden: int) -> None:
        self._limits, self._hidden = limits, hidden
        self._last_samples = np.zeros(limits.remembered, np.int32)
        self._caches = Caches(limits)
        self._bytes = 0

    def matrix(self, weight: Weight, on_host: bool = False) -> Matrix:
        return Matrix(self.vector(weight.floats()))

    def finish(self, matrix: Matrix, activation: Activation, bias: Floats | None) -> Matrix:
        return Matrix(matrix.values, activation, bias)

    def vector(self, values: Floats) -> Array:
        self._bytes += values.nbytes
        return values

    taps = vector

    def pages(
        self,
        heads: int,
        key_width: int,
        value_width: int,
        latent: bool,
        on_host: bool = False,
        window: int = 0,
    ) -> Pages:
        if window:
            shape = ring_pages(window) * PAGE_TOKENS, heads, key_width
            rings = tuple(self.slots(int(np.prod(shape))).reshape(-1, *shape) for _ in range(2))
            keys, values = np.zeros((2, self._limits.step_tokens, *shape[1:]), np.float32)
            return Pages(keys, values, window, rings)

        def pool(width: int) -> Array:
            return self._caches.pool(PAGE_TOKENS * heads * width).reshape(-1, heads, width)

        keys = pool(key_width)
        return Pages(keys, keys[..., :value_width] if latent else pool(value_width))

    def slots(self, floats: int, on_host: bool = False) -> Array:
        return self._caches.state(floats)

    def journal(self, floats: int, shared: bool, on_host: bool = False) -> Array:
        return np.zeros((self._limits.slots, self._limits.journal_rows(shared), floats), np.float32)

    def trail(self) -> tuple[Array, Array]:
        recent = self._caches.state(PAGE_TOKENS * self._hidden)
        return recent.reshape(-1, PAGE_TOKENS, self._hidden), self._caches.pool(self._hidden)

    @property
    def limits(self) -> Limits:
        return self._limits

    def sibling(self, limits: Limits, hidden: int) -> "ReferenceBackend":
        other = ReferenceBackend(limits, hidden)
        other._last_samples = self._last_samples
        return other

    def cache_sizes(self) -> CacheSizes:
        return self._caches.sizes

    def prepare(self, forward: Forward, progress: Callable[[], None]) -> Forward:
        self._caches.pad()
        progress()
        return forward

    def memory_bytes(self) -> int:
        return self._bytes

    def upload(self, batch: Batch) -> Frame:
        for move in batch.each_move():
            self._caches.move(move)
        sequences = batch.sequences
        owners = np.repeat(sequences, sequences["count"])
        last = self._last_samples[owners["slot"]].clip(0)
        tokens = np.where(batch.tokens == LAST_SAMPLE, last, batch.tokens)
        positions = owners["position"] + np.arange(len(tokens)) - owners["row"]
        return Frame(batch, tokens, positions, np.zeros((len(tokens), self._hidden), np.float32))

    def write(self, frame: Frame, hidden: Floats) -> None:
        frame.hidden[:] = hidden

    def read(self, frame: Frame, norm: Norm | None = None) -> Callable[[], Floats]:
        return lambda: self.norm(frame.hidden, norm) if norm else frame.hidden

    def outputs(self, frame: Frame) -> Callable[[], Outputs]:
        return lambda: frame.outputs

    def release(self) -> None:
        """NumPy frees tensors by itself."""

    def look_up(self, frame: Frame, table: Matrix) -> None:
        frame.hidden[:] = self.token_rows(frame, table)

    def add_features(self, frame: Frame, part: int) -> None:
        if len(rows := frame.batch.pictured):
            values = frame.batch.features.reshape(len(rows), -1, self._hidden)[:, part]
            frame.hidden[rows] = frame.hidden[rows] + values if part else values

    def token_rows(self, frame: Frame, table: Matrix) -> Array:
        return table.values[frame.resolved(self._last_samples)]

    def norm(self, x: Array, norm: Norm) -> Array:
        heads = x.reshape(len(x), -1, len(norm.gain))
        scale = np.sqrt(np.mean(heads * heads, -1, keepdims=True) + norm.epsilon)
        return np.reshape(heads / scale * norm.gain, x.shape)

    def spare_other_rows(self, frame: Frame) -> None:
        """All rows are computed."""

    def norm_outputs(self, frame: Frame, norm: Norm) -> Array:
        return self.norm(frame.hidden[frame.batch.outputs["row"]], norm)

    def linear(
        self, x: Array, matrices: Sequence[Matrix], biases: Sequence[Array] | None = None
    ) -> list[Array]:
        return [matrix.times(x) + (biases[i] if biases else 0) for i, matrix in enumerate(matrices)]

    def add_linear(
        self,
        frame: Frame,
        x: Array,
        matrix: Matrix,
        gate: Array | None = None,
        bias: Array | None = None,
        scale: float = 1.0,
    ) -> None:
        product = matrix.times(x) * scale + (0 if bias is None else bias)
        frame.hidden += product * (1 if gate is None else sigmoid(gate))

    def branch_linear(self, frame: Frame, x: Array, matrix: Matrix) -> Array:
        return matrix.times(x)

    def add_normed(
        self, frame: Frame, branches: Sequence[tuple[Array, Norm]], norm: Norm | None, keep: float
    ) -> None:
        total = sum((self.norm(*branch) for branch in branches), np.zeros_like(frame.hidden))
        frame.hidden[:] = frame.hidden * keep + (self.norm(total, norm) if norm else total)

    def gated_linear(self, x: Array, gate: Matrix, up: Matrix) -> Array:
        return activate(gate.activation, gate.times(x), up.times(x))

    def gated_input(
        self, frame: Frame, gate: Matrix, x: Array, norm: Norm, rows: Array, scale: float
    ) -> Array:
        up = self.norm(x, norm) + scale * rows
        return activate(gate.activation, gate.times(frame.hidden), up)

    def head_linear(self, x: Array, matrix: Matrix) -> Array:
        heads = x.reshape(len(x), len(matrix.values), -1).swapaxes(0, 1)
        return np.reshape((heads @ matrix.values.swapaxes(1, 2)).swapaxes(0, 1), (len(x), -1))

    def rope_store(
        self,
        frame: Frame,
        q: Array,
        k: Array | None,
        v: Array | None,
        norms: Sequence[Norm] | None,
        rope: Rope,
        pages: Pages,
    ) -> Array:
        def normed(x: Array, index: int) -> Array:
            return self.norm(x, norms[index]) if norms and index < len(norms) else x

        def turned(x: Array) -> Array:
            x = turn(x, size, frame.turns(rope), rope)
            return spread(x) if key_bits == 4 else x

        size = pages.keys.shape[-1]
        key_bits, value_bits = self._limits.kv_bits
        if k is not None and v is not None:
            self._store(frame, pages, pages.keys, turned(normed(k, 1)), key_bits)
            values = normed(v, 2).reshape(len(v), -1, size)
            self._store(frame, pages, pages.values, values, value_bits)
        return sharpen(turned(normed(q, 0)), frame.positions, rope)

    def latent_store(
        self,
        frame: Frame,
        q_latent: Array,
        q_rope: Array,
        latent: Array,
        k_rope: Array,
        norm: Norm,
        rope: Rope,
        pages: Pages,
    ) -> Array:
        def join(plain: Array, turned: Array) -> Array:
            turned = turn(turned, 2 * rope.pairs, frame.positions, rope)
            return np.concatenate([plain.reshape(*turned.shape[:2], -1), turned], -1)

        keys = join(self.norm(latent, norm), k_rope)
        self._store(frame, pages, pages.keys, keys, self._limits.kv_bits[0])
        return sharpen(join(q_latent, q_rope), frame.positions, rope)

    def attend(
        self,
        frame: Frame,
        q: Array,
        pages: Pages,
        scale: float,
        gate: Array | None = None,
        sinks: Array | None = None,
    ) -> Array:
        mixed = np.empty((*q.shape[:2], pages.values.shape[-1]), np.float32)
        group = q.shape[1] // pages.keys.shape[1]
        for sequence, rows in frame.sequences():
            past, keys, values = pages.visible(frame, sequence)
            too_old = frame.positions[rows, None] - past >= (pages.window or np.inf)
            unseen = too_old | (past >= frame.sights[rows, None])
            for head in range(q.shape[1]):
                scores = np.where(unseen, -np.inf, q[rows, head] @ keys[:, head // group].T * scale)
                sink = np.full_like(scores[:, :1], -np.inf if sinks is None else sinks[head])
                weights = softmax(np.hstack([scores, sink]))[:, :-1]
                mixed[rows, head] = weights @ values[:, head // group]
        return mixed.reshape(len(q), -1) * (1 if gate is None else sigmoid(gate))

    def slide(self, frame: Frame, pages: Pages) -> None:
        for ring, new in zip(pages.rings, (pages.keys, pages.values), strict=True):
            for sequence, rows in frame.sequences():
                last = slice(max(rows.start, rows.stop - ring.shape[1]), rows.stop)
                ring[sequence["slot"], frame.positions[last] % ring.shape[1]] = new[last]

    def conv(
        self,
        frame: Frame,
        x: Array,
        taps: Array,
        slots: Array,
        bias: Array | None = None,
        gates: tuple[Array, Array] | None = None,
        journal: Array | None = None,
    ) -> Array:
        x = x * gates[0] if gates else x
        taps, result = taps.reshape(x.shape[1], -1).T, np.empty_like(x)
        for sequence, rows in frame.sequences():
            history = slot_state(slots, sequence).reshape(len(taps) - 1, -1)
            inputs, kept = journaled(journal, sequence, x[rows])
            window = np.concatenate([history, inputs])
            sums = np.sum([window[i : i + len(inputs)] * tap for i, tap in enumerate(taps)], 0)
            result[rows] = sums[sequence["replay"] :]
            history[:] = window[kept : kept + len(history)]
        result += 0 if bias is None else bias
        return result * gates[1] if gates else silu(result)

    def scan(
        self,
        frame: Frame,
        xbc: Array,
        steps: Array,
        gate: Array,
        scan: Scan,
        slots: Array,
        journal: Array | None = None,
    ) -> Array:
        width, group = scan.heads * scan.size, np.arange(scan.heads) * scan.groups // scan.heads
        ends = [width, width + scan.groups * scan.state_size]
        x, b, c = np.split(xbc, ends, 1)
        own = np.hstack([x, b, np.logaddexp(0, steps + scan.step_bias)])
        c = c.reshape(len(c), scan.groups, -1)[:, group]
        result = x.reshape(len(x), scan.heads, -1) * scan.skip[:, None]
        for sequence, rows in frame.sequences():
            home = slot_state(slots, sequence).reshape(scan.heads, scan.size, -1)
            inputs, kept = journaled(journal, sequence, own[rows])
            state = home.copy()
            for done, row in enumerate(inputs, 1):
                value, key, step = np.split(row, ends)
                value = step[:, None] * value.reshape(scan.heads, -1)
                state *= np.exp(step * scan.decay_rate)[:, None, None]
                state += value[..., None] * key.reshape(scan.groups, 1, -1)[group]
                if (t := rows.stop - 1 + done - len(inputs)) >= rows.start:
                    result[t] += (state @ c[t, :, :, None])[..., 0]
                if done == kept:
                    home[:] = state
        return np.asarray(result.reshape(len(x), -1) * silu(gate))

    def group_norm(self, x: Array, norm: Norm, groups: int) -> Array:
        plain = Norm(np.ones(x.shape[1] // groups, np.float32), norm.epsilon)
        return np.asarray(self.norm(x, plain) * norm.gain)

    def delta_rule(
        self,
        frame: Frame,
        qkv: Array,
        beta: Array,
        alpha: Array,
        rule: DeltaRule,
        slots: Array,
        journal: Array | None = None,
    ) -> Array:
        q, k, v = np.split(
            qkv.reshape(len(qkv), -1, rule.size), [rule.key_heads, 2 * rule.key_heads], 1
        )
        key_head = np.arange(rule.value_heads) % rule.key_heads
        if rule.grouped:
            key_head.sort()
        q = unit(q, rule.epsilon)[:, key_head] * rule.size**-0.5
        k = unit(k, rule.epsilon)
        decay = np.exp(rule.decay_rate * np.logaddexp(0, alpha + rule.decay_bias))
        parts = k.reshape(len(k), -1), v.reshape(len(v), -1), decay, sigmoid(beta)
        ends, result = np.cumsum([part.shape[1] for part in parts]), np.empty_like(v)
        for sequence, rows in frame.sequences():
            home = slot_state(slots, sequence).reshape(
                -1, rule.size, rule.size
            )  # [head, key, value]
            inputs, kept = journaled(journal, sequence, np.hstack([part[rows] for part in parts]))
            state = home.copy()
            for done, row in enumerate(inputs, 1):
                key, value, fade, rate = np.split(row, ends[:-1])
                key = key.reshape(-1, rule.size)[key_head]
                state *= fade[:, None, None]
                error = value.reshape(-1, 1, rule.size) - key[:, None] @ state
                state += key[:, :, None] * (rate[:, None, None] * error)
                if (t := rows.stop - 1 + done - len(inputs)) >= rows.start:
                    result[t] = (q[t, :, None] @ state)[:, 0]
                if done == kept:
                    home[:] = state
        return result.reshape(len(qkv), -1)

    def join_states(
        self,
        frame: Frame,
        table: Matrix,
        norms: tuple[Norm, Norm],
        trail: tuple[Array, Array],
        final: Norm | None,
    ) -> Array:
        recent, page_ends = trail
        before = np.zeros_like(frame.hidden)
        if final:
            before[1:] = self.norm(frame.hidden, final)[:-1]
        else:
            frame.hidden[:] = 0
        for sequence, rows in frame.sequences():
            page, place = divmod(sequence["position"] - 1, PAGE_TOKENS)
            if page < 0:
                before[rows.start] = 0
            elif place == PAGE_TOKENS - 1:
                before[rows.start] = page_ends[frame.batch.pages[sequence["pages"] + page]]
            else:
                before[rows.start] = recent[sequence["slot"], place]
        halves = self.token_rows(frame, table), before
        return np.hstack([self.norm(x, norm) for x, norm in zip(halves, norms, strict=True)])

    def keep_states(self, frame: Frame, norm: Norm, trail: tuple[Array, Array]) -> None:
        (recent, page_ends), states = trail, self.norm(frame.hidden, norm)
        for sequence, rows in frame.sequences():
            cells = frame.cells(sequence, frame.positions[rows])
            for cell, state in zip(cells, states[rows], strict=True):
                page, place = divmod(cell, PAGE_TOKENS)
                recent[sequence["slot"], place] = state
                if place == PAGE_TOKENS - 1:
                    page_ends[page] = state

    def gated_norm(self, x: Array, norm: Norm, gate: Array) -> Array:
        return np.asarray(self.norm(x, norm) * silu(gate))

    def route(self, frame: Frame, logits: Array, router: Router) -> Picks:
        scores = sigmoid(logits) if router.sigmoid else softmax(logits)
        ranked = scores if router.bias is None else scores + router.bias
        if router.groups > 1:
            grouped = ranked.reshape(len(ranked), router.groups, -1).copy()
            order = np.argsort(-np.sort(grouped)[..., -2:].sum(-1), kind="stable")
            np.put_along_axis(grouped, order[:, router.used_groups :, None], -np.inf, 1)
            ranked = grouped.reshape(ranked.shape)
        experts = np.argsort(-ranked, kind="stable")[:, : router.used]
        weights = np.take_along_axis(scores, experts, 1)
        if router.normalize:
            weights = weights / weights.sum(1, keepdims=True).clip(1e-20)
        factors = 1 if router.factors is None else router.factors[experts]
        return experts, weights * router.scale * factors

    def add_experts(
        self, frame: Frame, x: Array, picks: Picks, gate: Matrix, up: Matrix, down: Matrix
    ) -> None:
        frame.hidden += self.branch_experts(frame, x, picks, gate, up, down)

    def branch_experts(
        self, frame: Frame, x: Array, picks: Picks, gate: Matrix, up: Matrix, down: Matrix
    ) -> Array:
        (experts, weights), total = picks, np.zeros_like(frame.hidden)
        for expert in np.unique(experts):
            rows, choices = np.nonzero(experts == expert)
            inner = self.gated_linear(x[rows], gate[expert], up[expert])
            total[rows] += down[expert].times(inner) * weights[rows, choices, None]
        return total

    def soft_cap(self, logits: Array, cap: float) -> None:
        logits[:] = cap * np.tanh(logits / cap)

    def sample(self, frame: Frame, logits: Array) -> None:
        frame.outputs = Outputs(np.empty(len(logits), np.int32), {})
        for i, (row, output) in enumerate(zip(logits, frame.batch.outputs, strict=True)):
            token = sampling.choose(row, output, frame.batch, frame.tokens[output["row"]])
            frame.outputs.tokens[i] = token
            if output["slot"] >= 0:
                self._last_samples[output["slot"]] = token
            if output["num_logprobs"] >= 0 and token != NO_TOKEN:
                frame.outputs.logprobs[i] = sampling.report(row, token, output["num_logprobs"])

    def _store(self, frame: Frame, pages: Pages, cache: Array, heads: Array, bits: int) -> None:
        if bits < 16:
            heads = rounded(heads.reshape(-1, 32), bits).reshape(heads.shape)
        for sequence, rows in frame.sequences():
            cache[pages.cells(frame, sequence, frame.positions[rows])] = heads[rows]
