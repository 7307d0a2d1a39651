"""One worker's run: set up, then step, validate and save."""

import signal
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from gpt_static.backend.peers import Peers, join
from gpt_static.checkpoint.manifest import Progress
from gpt_static.checkpoint.native import NativeCheckpoint
from gpt_static.checkpoint.tensors import TensorSource
from gpt_static.errors import StoppedError
from gpt_static.model.table import RandomWeights
from gpt_static.parallel.strategy import make_strategy
from gpt_static.parallel.topology import Topology
from gpt_static.program.engine import Engine
from gpt_static.program.placement import Placement
from gpt_static.train.inputs import RunInputs
from gpt_static.train.records import EvaluationRecord, TrainRecord
from gpt_static.train.report.console import Console
from gpt_static.train.report.metrics import Metrics
from gpt_static.train.report.profiling import Profiler
from gpt_static.train.report.summary import describe_run
from gpt_static.train.resume import find_resume_point
from gpt_static.train.run_config import resolved_flags, save_run_config
from gpt_static.train.saver import Saver
from gpt_static.train.trainer import Trainer
from gpt_static.train.workers.agreement import check_same_inputs, check_shared_folder, verify_together
from gpt_static.train.workers.patience import patiently
from gpt_static.train.workers.signals import StopSignals

TEST_FACTOR = 10


class Run:
    def __init__(self, inputs: RunInputs, peers: Peers, resources: ExitStack) -> None:
        config = inputs.config
        output_dir = config.files.output_dir
        device = peers.device
        strategy = make_strategy(inputs.layout, config.parallel, config.hardware, device)
        rings = Topology(strategy.layout).rings(join(strategy.fleet))
        self._signals = resources.enter_context(StopSignals())
        self._peers = peers
        check_same_inputs(inputs, peers)
        check_shared_folder(output_dir, peers)
        resume = find_resume_point(inputs, partial(verify_together, peers))
        peers.connect(rings.shared())
        worker = Placement(inputs.model, inputs.seq_len, strategy, rings, device)
        self._engine = Engine(worker, config.optimizer, config.loop.seed)
        self._console = Console(silent=not peers.is_first, logging_freq=config.loop.logging_freq, workers=peers.size)
        for line in describe_run(inputs, strategy, device):
            self._console.say(line)

        for step, cause in resume.passed_over.items():
            self._console.warn(f"Passing over model_{step}, which is kept. {cause}")
        progress = self._load(inputs, resume.checkpoint)
        _write_programs(self._engine, output_dir, peers.rank)

        self._options = config.loop
        self._trainer = Trainer(inputs, self._engine, peers, progress)
        saver = Saver(inputs, self._engine.state, peers, self._console, list(resume.passed_over))
        self._saver = resources.enter_context(closing(saver))
        self._profiler = Profiler(inputs.profiler, output_dir, peers.rank, device, self._console)
        self._metrics = patiently(
            peers,
            "reading the run's metrics",
            lambda: resources.enter_context(closing(_open_records(inputs, progress.step))) if peers.is_first else None,
        )

    def train(self) -> None:
        options, trainer = self._options, self._trainer
        eval_iters = 0 if options.check_accuracy else options.eval_iters
        stop_signal, traced = 0, False
        with self._console.progress(trainer.progress.step, options.max_steps):
            while trainer.progress.step < options.max_steps and not (stop_signal or traced):
                step = trainer.progress.step + 1
                if step % options.save_steps == 0 and step < options.max_steps and not options.check_accuracy:
                    self._saver.make_room()
                self._profiler.before(step)
                record, pace = trainer.advance()
                self._console.trained(record, pace)
                self._record(record)
                traced = self._profiler.after(step)
                if step % options.eval_freq == 0:
                    self._report(trainer.evaluate("valid", eval_iters))
                stop_signal = max(self._peers.share(self._signals.number))
                is_last = bool(stop_signal) or traced or step == options.max_steps
                if is_last or step % options.save_steps == 0:
                    self._save()
                self._saver.poll()
            self._saver.finish()
        if stop_signal:
            message = f"Stopped by {signal.Signals(stop_signal).name} after step {step}. The same command goes on."
            raise StoppedError(stop_signal, message if self._peers.is_first else "")
        if not traced:
            self._report(trainer.evaluate("test", TEST_FACTOR * eval_iters))

    def _load(self, inputs: RunInputs, resumed: NativeCheckpoint | None) -> Progress:
        if resumed and resumed.manifest.progress:
            self._console.say(f"Resuming from {resumed.folder}")
            self._fill(resumed, moments=True)
            return resumed.manifest.progress
        weights, updates = inputs.origin.weights, inputs.origin.adam_updates
        if updates is not None:
            self._console.say(f"Going on with the checkpoint's Adam state, after {updates:,} updates")
        self._fill(weights or RandomWeights(inputs.model, inputs.config.loop.seed), moments=updates is not None)
        return Progress(updates=updates or 0)

    def _fill(self, source: TensorSource, *, moments: bool) -> None:
        patiently(self._peers, "loading weights", partial(self._engine.state.load, source, moments=moments))
        with self._peers.watching("spreading the weights"):
            self._engine.publish()

    def _save(self) -> None:
        if self._options.check_accuracy:
            return
        if self._metrics:
            self._metrics.flush()
        self._saver.begin(self._trainer.progress)

    def _report(self, record: EvaluationRecord | None) -> None:
        if record:
            self._console.evaluated(record)
            self._record(record)

    def _record(self, record: TrainRecord | EvaluationRecord) -> None:
        if self._metrics:
            self._metrics.add(record)


def _open_records(inputs: RunInputs, step: int) -> Metrics:
    save_run_config(inputs)
    return Metrics(inputs.config.files.output_dir, step, inputs.config.loop.report_to, resolved_flags(inputs))


def _write_programs(engine: Engine, output_dir: Path, rank: int) -> None:
    folder = output_dir / "program_desc"
    folder.mkdir(exist_ok=True)
    for name, text in engine.describe().items():
        (folder / f"{name}.txt.{rank}").write_text(text)
