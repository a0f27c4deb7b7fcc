"""One rank of the engine. It is a plain class: executors decide where it runs."""

import functools
import pkgutil
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tokenshard.api.errors import ConfigError
from tokenshard.collectives.group import Group
from tokenshard.kernels import activation_dtype, kernels_for
from tokenshard.kernels.transfer import Download
from tokenshard.layers.context import Context
from tokenshard.models import FAMILIES, model_names
from tokenshard.protocol.plan import StepPlan, StepResult
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.protocol.timing import Stopwatch, Timing
from tokenshard.sampling.sampler import BatchSampler
from tokenshard.sampling.settings import SlotSettings
from tokenshard.weights.adapters import AdapterWeights
from tokenshard.weights.checkpoint import open_checkpoint
from tokenshard.weights.store import Weights
from tokenshard.workers import devices
from tokenshard.workers.adapters import AdapterSlots
from tokenshard.workers.decoders import build_decoder, canvas_table
from tokenshard.workers.drafting import build_drafting
from tokenshard.workers.forward import Forward
from tokenshard.workers.grammars import Grammars, StepGrammars
from tokenshard.workers.maintenance import Maintenance
from tokenshard.workers.readouts import Probe, Readouts, Records, Tile, pack
from tokenshard.workers.routed_experts import download_routes, route_buffer
from tokenshard.workers.sampling_graphs import SamplingGraphs
from tokenshard.workers.sampling_table import SamplingTable
from tokenshard.workers.states import States
from tokenshard.workers.warmup import heaviest_plans, warmup_plans, with_adapter


class _Launched(NamedTuple):
    gathered: Download
    direct: Download
    faults: list[tuple[int, int, str]]
    timings: list[Timing]
    routes: Download | None
    slow_masks: list[tuple[int, float]]


class Worker:
    def __init__(self, setup: WorkerSetup, group: Group, device: torch.device) -> None:
        self._setup, self._group, self._device = setup, group, device
        self.runs_ahead = device.type == "cuda"  # whether `launch` returns before its step is done

        config, dtype = setup.config, devices.resolve_dtype(setup.config, setup.spec, device)
        devices.check_compiler(config, device)
        kernels, self.platform = kernels_for(device, dtype), devices.platform_name(device, dtype)
        self.is_faster_in_bfloat16 = devices.is_faster_in_bfloat16(device, dtype)
        if group.rank == 0:
            devices.warn_of_float32(config, dtype, device)
        self._foreign_bytes = devices.bytes_in_use(device)
        self._states = States(setup, device)
        self._routes = route_buffer(setup, group.rank, device)
        mapper = model_names(setup.spec, setup.kv_cache.scale_names)
        self._adapter_slots = slots = AdapterSlots(config, kernels, mapper, dtype, device)
        adapters = slots if config.enable_lora else None
        context = Context(
            kernels,
            group,
            device,
            activation_dtype(device, dtype),
            dtype,
            config.numerics,
            setup.max_reserved_len,
            self._states.pools,
            canvases=canvas_table(setup, device),
            routes=self._routes,
            dcp_size=config.decode_context_parallel_size,
            kv_cache=setup.kv_cache,
            adapters=adapters,
        )
        self._model = FAMILIES[setup.spec.family].build(context, setup.spec)
        self._weights = Weights(
            context.parameters,
            self._model.aliases,
            device,
            dtype,
            mapper,
            config.quantize_activations,
            config.quantization,
        )
        if setup.checkpoint:
            with open_checkpoint(setup.checkpoint, setup.revision, mapper) as checkpoint:
                self._weights.load(checkpoint)
            slots.allocate()
        self._adapters = AdapterWeights(self._weights, dtype, slots.shapes, slots.check_fits)

        self._forward = Forward(self._model, context, setup, bool(setup.diffusion), adapters)
        drafting = build_drafting(setup, context, self._model)
        self._settings = SlotSettings(setup, device)
        self._decoder, self._sampler = build_decoder(
            setup, context, self._model, self._settings, drafting.drafter
        )
        self._grammars = Grammars(setup.spec.vocab_size, device)
        self._recorded_sampling = self._build_recorded_sampling(context)
        self._probe: Probe | None = None
        if setup.probe:
            self._probe = pkgutil.resolve_name(setup.probe.path)(context, **setup.probe.arguments)
        self.maintenance = Maintenance(
            self._weights,
            self._adapters,
            slots,
            self._states,
            self._forward,
            drafting,
            self._grammars.compiled,
            self._recorded_sampling,
            group.rank,
            device,
            config.step_timeout,
            functools.partial(devices.unclaimed_bytes, config, device, self._foreign_bytes),
        )
        self._readouts: Readouts | None = None  # the last step's, which the next may reuse
        self._launched: deque[_Launched] = deque()

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> None:
        """Start a step. Only grammars, extensions and a newly placed adapter await the device."""
        watch = Stopwatch()
        self._settings.update(plan.left, plan.joins)
        self._states.grant(plan.grants)
        self._states.copy(plan.restores)
        tokens, batch, *conditioning = self._decoder.inputs(plan)
        grammars = self._grammars.begin_step(plan, self._settings, tokens, batch)
        adapted, adapts_head = self._adapter_slots.begin_step(plan, self._adapters.loaded)
        watch.record("prepare")

        hidden = self._forward(
            tokens, batch, *conditioning, readouts=plan.readouts, adapted=adapted
        )
        routes = download_routes(self._routes, len(tokens), self._setup)
        watch.record("forward")

        if not (readouts := self._readouts) or not readouts.serves(plan):
            sharded = self._setup.config.enable_batch_sharded_sampling
            readouts = self._readouts = Readouts(plan, self._settings, self._group, sharded)
        sampled: list[Records] = []
        records = None if adapts_head else self._recorded_sampling(plan, readouts, hidden, batch)
        if records is None:
            adapters = self._adapter_slots if adapts_head else None
            tiles = readouts.exchange(
                plan, hidden, self._model.head, batch, self._decoder, adapters
            )
            sampled = [self._sample(tile, grammars, watch) for tile in tiles]
            records = readouts.gather(sampled, self._device)
        else:
            watch.record("sample")
        feedback = readouts.gather_feedback(sampled, self._decoder.feedback_words, self._device)
        watch.record("gather")

        committed = self._decoder.commit(plan, batch, hidden, records, readouts.words, feedback)
        self._states.copy(plan.copies)
        if committed:
            self._decoder.propose(committed)
        watch.record("commit")

        gathered = Download(records if self._group.rank == 0 else records[:0])
        direct = Download(readouts.direct(sampled, self._device))
        faults = [fault for tile in sampled for fault in tile.faults]
        slow = grammars.slow_masks if grammars else []
        self._launched.append(_Launched(gathered, direct, faults, watch.timings, routes, slow))

    def collect(self) -> StepResult:
        """Wait for the oldest launched step."""
        gathered, direct, faults, timings, routes, slow_masks = self._launched.popleft()
        return StepResult(
            gathered=gathered.wait(),
            direct=direct.wait(),
            faults=faults,
            timings=timings,
            routes=routes.wait() if routes else None,
            slow_masks=slow_masks,
        )

    def max_kv_blocks(self) -> int:
        """How many blocks fit in memory beside the heaviest steps. All ranks call this together."""
        if self._device.type == "cuda" and not self._setup.config.num_kv_blocks:
            devices.return_free_memory(self._device)
            self._rehearse(1, heaviest_plans(self._setup))
        spare = devices.spare_bytes(self._setup.config, self._device, self._foreign_bytes)
        devices.return_free_memory(self._device)
        return self._states.blocks_within(spare)

    def allocate_cache(self, num_blocks: int) -> None:
        """Get ready to run. All ranks call this together."""
        self._rehearse(num_blocks, warmup_plans(self._setup))

    def close(self) -> None:
        """Call this before closing the group, which waits for the graphs that use it."""
        self.maintenance.drop_recordings()

    def _build_recorded_sampling(self, context: Context) -> SamplingGraphs | SamplingTable:
        setup, sampler = self._setup, self._sampler
        parts = self._model.head, self._decoder, self._settings
        fused = sampler.fused if isinstance(sampler, BatchSampler) else None
        if fused and context.group.size == 1 and not setup.config.enforce_eager:
            return SamplingTable(context, *parts, fused)
        return SamplingGraphs(setup, context, self._forward, *parts, sampler)

    def _sample(self, tile: Tile, grammars: StepGrammars | None, watch: Stopwatch) -> Records:
        watch.record("logits")
        probed = self._probe(tile) if self._probe else {}  # before the sampler edits the logits
        masks = grammars.masks(tile.readouts) if grammars else None
        records = pack(tile, self._sampler(tile.logits, tile.rows, masks), probed)
        watch.record("sample")
        return records

    def _rehearse(self, num_blocks: int, plans: Sequence[StepPlan]) -> None:
        if self._setup.config.enable_lora:  # The plain steps come last, and clear the adapter.
            plans = [*map(with_adapter, plans), *plans]
        try:
            if refusal := self.maintenance.wake_cache(num_blocks):
                raise ConfigError(f"{refusal}; lower num_kv_blocks")
            self.maintenance.record()
            for plan in plans if self._weights.on_device else ():
                if len(self._launched) == 2:  # No more are ever in flight.
                    self.collect()
                self.launch(plan)
        except torch.OutOfMemoryError as error:
            raise ConfigError(
                f"{self._device} has no memory left for a step; raise tensor_parallel_size, or "
                "lower max_num_batched_tokens, max_num_seqs, max_logprobs or num_kv_blocks"
            ) from error
        while self._launched:
            self.collect()
