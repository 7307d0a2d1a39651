"""One worker's run: set up, then step, validate and save."""

from contextlib import ExitStack, closing
from pathlib import Path

from gpt_static.backend.device import open_device
from gpt_static.backend.peers import Peers, join
from gpt_static.checkpoint.manifest import Progress
from gpt_static.checkpoint.native import NativeCheckpoint
from gpt_static.model.table import RandomWeights
from gpt_static.parallel.strategy import make_strategy
from gpt_static.parallel.topology import Topology
from gpt_static.program.engine import Engine
from gpt_static.program.worker import Worker
from gpt_static.train.console import Console
from gpt_static.train.job import Job
from gpt_static.train.metrics import Metrics
from gpt_static.train.profiling import Profiler
from gpt_static.train.records import EvaluationRecord, TrainRecord
from gpt_static.train.saver import Saver
from gpt_static.train.summary import describe_run
from gpt_static.train.trainer import Trainer

TEST_FACTOR = 10


class Run:
    def __init__(self, job: Job, resumed: NativeCheckpoint | None, resources: ExitStack) -> None:
        config = job.config
        output_dir = config.files.output_dir
        device = open_device(config.hardware.device, our_kernels=config.hardware.cpu_kernels)
        strategy = make_strategy(job.layout, config.parallel, config.hardware, device)
        rings = Topology(strategy.layout).rings(join(strategy.fleet))
        peers = Peers(rings.world, rings.shared(), device, config.parallel.comm_timeout)
        resources.enter_context(peers.naming_failures())
        worker = Worker(job.model, job.seq_len, strategy, rings, device)
        self._engine = Engine(worker, config.optimizer, config.loop.seed)
        self._console = Console(silent=not peers.is_first, logging_freq=config.loop.logging_freq, workers=peers.size)
        for line in describe_run(job, strategy, device):
            self._console.say(line)

        progress = self._load(job, resumed)
        _write_programs(self._engine, output_dir, peers.rank)

        self._options = config.loop
        self._trainer = Trainer(job, self._engine, progress)
        self._saver = Saver(job, peers)
        self._profiler = Profiler(job.profiler, output_dir, peers.rank, device, self._console)
        self._metrics = None
        if peers.is_first:
            self._metrics = resources.enter_context(closing(Metrics(output_dir, progress.step)))

    def train(self) -> None:
        options, trainer = self._options, self._trainer
        eval_iters = 0 if options.check_accuracy else options.eval_iters
        with self._console.progress(trainer.progress.step, options.max_steps):
            for step in range(trainer.progress.step + 1, options.max_steps + 1):
                self._profiler.before(step)
                record, pace = trainer.advance()
                self._console.trained(record, pace)
                self._record(record)
                stop = self._profiler.after(step)
                if step % options.eval_freq == 0:
                    self._report(trainer.evaluate("valid", eval_iters))
                if (stop or step == options.max_steps or step % options.save_steps == 0) and not options.check_accuracy:
                    self._save()
                if stop:
                    return
        self._report(trainer.evaluate("test", TEST_FACTOR * eval_iters))

    def _load(self, job: Job, resumed: NativeCheckpoint | None) -> Progress:
        if resumed and resumed.manifest.progress:
            self._console.say(f"Resuming from {resumed.folder}")
            self._engine.load(resumed, moments=True)
            return resumed.manifest.progress
        weights, updates = job.origin.weights, job.origin.adam_updates
        if updates is not None:
            self._console.say(f"Going on with the checkpoint's Adam state, after {updates:,} updates")
        self._engine.load(weights or RandomWeights(job.model, job.config.loop.seed), moments=updates is not None)
        return Progress(updates=updates or 0)

    def _save(self) -> None:
        if self._metrics:
            self._metrics.flush()
        self._console.say(f"Saved {self._saver.save(self._engine.state.pieces(), self._trainer.progress)}")

    def _report(self, record: EvaluationRecord | None) -> None:
        if record:
            self._console.evaluated(record)
            self._record(record)

    def _record(self, record: TrainRecord | EvaluationRecord) -> None:
        if self._metrics:
            self._metrics.add(record)


def _write_programs(engine: Engine, output_dir: Path, rank: int) -> None:
    folder = output_dir / "program_desc"
    folder.mkdir(exist_ok=True)
    for name, text in engine.describe().items():
        (folder / f"{name}.txt.{rank}").write_text(text)
