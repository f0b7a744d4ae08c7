"""Random programs that mix all features of an exchange, with gradients, against a dense reference."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from torch.utils.checkpoint import checkpoint

import tokenferry

EXPERT_COUNT, HIDDEN, TOPK, MAX_TOKENS, MAX_IN_FLIGHT = 5, 12, 3, 6, 3
MAX_ROWS = 4 * MAX_TOKENS * TOPK
LAYOUTS = [
    {},
    {"align": 4},
    {"expand": False},
    {"static": True},
    {"static": True, "expand": False},
    {"static_rows": MAX_ROWS},
    {"stride": MAX_ROWS},
]
seeds = st.integers(0, 2**32)
quantizations = st.sampled_from([None, None, "int8", "fp8"])


def quantize_straight_through(x, quantize):
    if quantize is None:
        return x
    values = x.detach()
    max_magnitudes = values.abs().amax(1, keepdim=True)
    if quantize == "int8":
        factors = torch.tensor(127.0) / (max_magnitudes + 1e-12)
        restored = (values * factors).round() / factors
    else:
        factors = torch.tensor(448.0) / max_magnitudes.clamp(min=1e-4)
        restored = (values * factors).to(torch.float8_e4m3fn).float() / factors
    return x + (restored - values)


def run_experts(batch, parameters):
    """Expert `e` computes `tanh(row * parameters[e])`. Unused rows go through an expert too."""
    rows = batch.rows if batch.scales is None else tokenferry.dequantize(batch.rows, batch.scales)
    if len(parameters) == 0:
        return torch.empty(0, HIDDEN) if len(rows) == 0 else rows
    if batch.expert_ids is not None:
        return ((rows[:, None] * parameters[batch.expert_ids]).tanh() * batch.weights[..., None]).sum(1)
    experts = torch.searchsorted(batch.ends[:, -1].contiguous(), torch.arange(len(rows)), right=True)
    return (rows * parameters[experts.clamp(max=len(parameters) - 1)]).tanh()


@dataclass
class CallResult:
    """The result of a call on each rank, or its `Pending`, and what the reference has for it."""

    actual: list
    expected: list
    routing: tuple | None = None  # of a batch: the ids and the reference's weights
    is_combined: bool = False


class Program(RuleBasedStateMachine):
    """Each rule runs on all ranks.

    The ranks choose independently whether a call is asynchronous, when to wait for it, and which of their
    tensors require a gradient.
    """

    threads = ()

    @initialize(rank_count=st.integers(1, 4), transport=st.sampled_from(["auto", "loopback"]), seed=seeds)
    def create_ranks(self, rank_count, transport, seed):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.ranks = range(rank_count)
        self.threads = [ThreadPoolExecutor(1) for _ in self.ranks]
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TOKENFERRY_TRANSPORT", transport)
            self.groups = tokenferry.Group.for_threads(rank_count, 20)
        options = {
            "placement": [self.random.choice(self.ranks) for _ in range(EXPERT_COUNT)],
            "invariant": self.draw_bool(),
            "mask_lost": self.random.random() < 0.2,
            "allocator": self.random.choice(["auto", "torch"]),
            "max_in_flight": MAX_IN_FLIGHT,
        }
        ways = [
            self.random.choice(["auto", "staged", "direct"][: 3 - options["mask_lost"]]) for _ in self.ranks
        ]
        sizes = EXPERT_COUNT, HIDDEN, TOPK, MAX_TOKENS, "float32"
        self.exchanges = self.run_on_ranks(
            lambda rank: tokenferry.Exchange(self.groups[rank], *sizes, way=ways[rank], **options)
        )
        self.held_results = []
        self.start_step()

    def teardown(self):
        for thread, group in zip(self.threads, getattr(self, "groups", ()), strict=False):
            group.close()
            thread.shutdown()

    def draw_bool(self):
        return self.random.random() < 0.5

    def run_on_ranks(self, body):
        futures = [thread.submit(body, rank) for rank, thread in enumerate(self.threads)]
        errors = [error for future in futures if (error := future.exception())]
        if errors:
            raise min(errors, key=lambda error: isinstance(error, tokenferry.PeerError))
        return [future.result() for future in futures]

    def make_leaves(self, shapes):
        tensors = [torch.randn(shape, generator=self.generator) for shape in shapes]
        actual = [tensor.clone().requires_grad_(self.draw_bool()) for tensor in tensors]
        self.leaves.append(CallResult(actual, [tensor.requires_grad_() for tensor in tensors]))
        return self.leaves[-1]

    def start_step(self):
        self.leaves, self.batches, self.outputs = [], [], []
        self.unwaited = [[] for _ in self.ranks]
        self.token_counts = [self.random.choice([0, 1, 3, MAX_TOKENS]) for _ in self.ranks]
        self.parameters = self.make_leaves(
            [(len(exchange.local_experts), HIDDEN) for exchange in self.exchanges]
        )
        self.all_parameters = torch.zeros(EXPERT_COUNT, HIDDEN)
        for exchange, parameters in zip(self.exchanges, self.parameters.expected, strict=True):
            self.all_parameters[list(exchange.local_experts)] = parameters

    def wait(self, value, rank):
        if isinstance(value.actual[rank], tokenferry.Pending):
            value.actual[rank] = value.actual[rank].wait()
            self.unwaited[rank] = [other for other in self.unwaited[rank] if other is not value]
        return value.actual[rank]

    def call_exchange(self, name, get_arguments, expected, may_be_async=True, routing=None):
        """`get_arguments(rank)` returns the positional and keyword arguments of the call `name`."""
        value = CallResult([None] * len(self.ranks), expected, routing)
        is_async = [may_be_async and self.draw_bool() for _ in self.ranks]

        def run_rank(rank):
            arguments, options = get_arguments(rank)
            if is_async[rank] and len(self.unwaited[rank]) == MAX_IN_FLIGHT:
                self.wait(self.unwaited[rank][0], rank)
            value.actual[rank] = getattr(self.exchanges[rank], name + "_async" * is_async[rank])(
                *arguments, **options
            )
            self.unwaited[rank] += [value] * is_async[rank]

        self.run_on_ranks(run_rank)
        return value

    def check_output(self, value):
        """The reference continues from the same bits, since quantisation amplifies a rounding error."""
        for rank, actual in enumerate(self.run_on_ranks(lambda rank: self.wait(value, rank))):
            expected = value.expected[rank]
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
            value.expected[rank] = actual.detach() + (expected - expected.detach())
            self.held_results.append((actual.detach(), actual.detach().clone()))
        return value

    def choose_tokens(self):
        if self.outputs and self.draw_bool():
            return self.check_output(self.random.choice(self.outputs))
        return self.make_leaves([(count, HIDDEN) for count in self.token_counts])

    def make_routing(self):
        ids = [
            torch.randint(-1, EXPERT_COUNT, (count, TOPK), generator=self.generator)
            for count in self.token_counts
        ]
        return ids, self.make_leaves([(count, TOPK) for count in self.token_counts])

    def compute_expected_sums(self, tokens, ids, weights):
        return [
            ((x[:, None] * self.all_parameters[ids]).tanh() * (weights * (ids >= 0))[..., None]).sum(1)
            for x, ids, weights in zip(tokens, ids, weights, strict=True)
        ]

    @rule(layout=st.sampled_from(LAYOUTS), quantize=quantizations)
    def dispatch(self, layout, quantize):
        x, (ids, weights) = self.choose_tokens(), self.make_routing()
        self.batches.append(
            self.call_exchange(
                "dispatch",
                lambda rank: ((x.actual[rank], ids[rank], weights.actual[rank], quantize), layout),
                [quantize_straight_through(tokens, quantize) for tokens in x.expected],
                routing=(ids, weights.expected),
            )
        )

    @precondition(lambda self: self.batches)
    @rule(quantize=quantizations)
    def redispatch(self, quantize):
        x, batch = self.choose_tokens(), self.random.choice(self.batches)
        self.batches.append(
            self.call_exchange(
                "redispatch",
                lambda rank: ((x.actual[rank], self.wait(batch, rank).route(), quantize), {}),
                [quantize_straight_through(tokens, quantize) for tokens in x.expected],
                routing=batch.routing,
            )
        )

    @precondition(lambda self: self.batches)
    @rule(bias_count=st.sampled_from([0, 0, 0, 1, 2]), has_out=st.booleans(), by_rank=st.booleans())
    def combine(self, bias_count, has_out, by_rank):
        self.combine_batch(self.random.choice(self.batches), bias_count, has_out, by_rank)

    def combine_batch(self, batch, bias_count=0, has_out=False, by_rank=False):
        biases = [self.choose_tokens() for _ in range(bias_count)]

        def get_arguments(rank):
            options = {"by_rank": by_rank}
            if biases:
                terms = tuple(bias.actual[rank] for bias in biases)
                options["bias"] = terms if bias_count == 2 else terms[0]
            if has_out:
                options["out"] = torch.empty(self.token_counts[rank], HIDDEN)
            local_batch = self.wait(batch, rank)
            return (run_experts(local_batch, self.parameters.actual[rank]), local_batch), options

        sums = self.compute_expected_sums(batch.expected, *batch.routing)
        expected = [sums[rank] + sum(bias.expected[rank] for bias in biases) for rank in self.ranks]
        batch.is_combined = True
        self.outputs.append(self.call_exchange("combine", get_arguments, expected, may_be_async=not biases))

    @rule(layout=st.sampled_from(LAYOUTS))
    def run_checkpointed_layer(self, layout):
        x, (ids, weights) = self.choose_tokens(), self.make_routing()

        def run_layer(exchange, x, ids, weights, parameters):
            batch = exchange.dispatch(x, ids, weights, **layout)
            return exchange.combine(run_experts(batch, parameters), batch)

        def run_rank(rank):
            tensors = x.actual[rank], ids[rank], weights.actual[rank], self.parameters.actual[rank]
            return checkpoint(run_layer, self.exchanges[rank], *tensors, use_reentrant=False)

        self.outputs.append(
            CallResult(
                self.run_on_ranks(run_rank), self.compute_expected_sums(x.expected, ids, weights.expected)
            )
        )

    @precondition(lambda self: any(self.unwaited))
    @rule()
    def wait_in_any_order(self):
        chosen = [self.random.sample(values, self.random.randint(0, len(values))) for values in self.unwaited]
        self.run_on_ranks(lambda rank: [self.wait(value, rank) for value in chosen[rank]])

    @rule(error_kind=st.sampled_from(["id", "dtype", "refuse"]))
    def fail_round(self, error_kind):
        failing_rank = self.random.choice(self.ranks)

        def run_rank(rank):
            own_error_kind = error_kind if rank == failing_rank else None
            if own_error_kind == "refuse":
                return self.exchanges[rank].refuse(KeyError("no such expert"))
            x = torch.ones(1, HIDDEN, dtype=torch.float64 if own_error_kind == "dtype" else torch.float32)
            with pytest.raises((ValueError, TypeError) if own_error_kind else tokenferry.PeerError):
                self.exchanges[rank].dispatch(
                    x, torch.full((1, TOPK), EXPERT_COUNT * (own_error_kind == "id"))
                )

        self.run_on_ranks(run_rank)

    @precondition(lambda self: self.batches or self.outputs)
    @rule(pass_count=st.integers(1, 2))
    def run_backward(self, pass_count):
        for batch in self.batches:
            if not batch.is_combined:
                self.combine_batch(batch)
        targets = [
            [torch.randn(count, HIDDEN, generator=self.generator) for count in self.token_counts]
            for _ in self.outputs
        ]
        orders = [self.random.sample(range(len(self.outputs)), len(self.outputs)) for _ in self.ranks]

        def run_rank(rank):
            loss = sum((self.wait(self.outputs[i], rank) * targets[i][rank]).sum() for i in orders[rank])
            for remaining in reversed(range(pass_count * loss.requires_grad)):
                loss.backward(retain_graph=remaining > 0)

        self.run_on_ranks(run_rank)
        expected_loss = sum(
            (self.check_output(output).expected[rank] * target[rank]).sum()
            for output, target in zip(self.outputs, targets, strict=True)
            for rank in self.ranks
        )
        (pass_count * expected_loss).backward()
        for leaves in self.leaves:
            for actual, expected in zip(leaves.actual, leaves.expected, strict=True):
                if actual.requires_grad:
                    gradients = [
                        torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
                        for leaf in (actual, expected)
                    ]
                    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
        for result, copy in self.held_results:
            assert torch.equal(result, copy)
        self.start_step()


TestProgram = Program.TestCase
TestProgram.settings = settings(
    max_examples=60, stateful_step_count=25, derandomize=True, deadline=None, database=None
)
