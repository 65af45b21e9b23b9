"""A user's training script, which also records what it does and obeys the test's files. See `rig.Trial`."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from oarlock_workers.agent.protocol import Notice
from oarlock_workers.training import Run, sockets
from tests.training import toy

folder, options = Path(sys.argv[1]), json.loads(sys.argv[2])
if options.get("seeded", True):
    torch.manual_seed(0)
model = toy.Model(plain=options.get("plain", False), hidden=options.get("hidden", 24))
optimizer, scheduler = toy.optimize(model)
run = Run(
    model,
    optimizer,
    toy.Sentences(),
    batch_size=11,
    micro_batch_size=options.get("micro", 2),
    scheduler=scheduler,
    layout=toy.layout(options.get("layout", "ddp")),
    **options.get("run", {}),
)
pipelined = "pp" in options.get("layout", "")


def record(kind, step, **fields):
    fields |= {"kind": kind, "step": step, "generation": run.generation.number, "rank": run.rank, "pid": os.getpid()}
    with (folder / "records").open("a") as file:
        file.write(json.dumps(fields | {"worker": os.environ.get("WORKER")}) + "\n")


def wait_for_abort():
    while run._member.notice is not Notice.ABORT:
        time.sleep(0.005)


def miss_the_agreement():
    """This rank's vote gets through, but the result never reaches it."""
    all_reduce = dist.all_reduce

    def once(tensor):
        dist.all_reduce = all_reduce
        all_reduce(tensor)
        wait_for_abort()
        raise dist.DistBackendError("lost")

    dist.all_reduce = once


def fault(point, step):
    order = folder / f"fault-{point}-{step}-{run.rank}"
    if order.exists():
        action = order.read_text()
        order.unlink()
        record("fault", step, action=action)
        {
            "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
            "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
            "terminate": lambda: os.kill(os.getpid(), signal.SIGTERM),
            "hang": lambda: time.sleep(600),
            "linger": lambda: time.sleep(options["linger"]),
            "wait": wait_for_abort,
            "miss": miss_the_agreement,
            "kill later": lambda: (wait_for_commits(step), os.kill(os.getpid(), signal.SIGKILL)),
            "error": lambda: 1 / 0,
            "break": lambda: sockets.cut_watched_by(run._group._pollers),
        }[action]()


def wait_for_commits(step):
    """Until every rank has either committed the step or been held back."""
    while True:
        records = map(json.loads, (folder / "records").read_text().splitlines())
        ranks = {each["rank"] for each in records if each["step"] == step and each["kind"] != "samples"}
        if len(ranks) == run.world_size:
            return
        time.sleep(0.005)


def pass_through_pipeline(step, words, targets):
    place = run.mesh.get_local_rank("pp")
    hidden = torch.zeros(*words.shape, toy.WIDTH, requires_grad=True)
    ends = [(words, hidden), (hidden, torch.zeros(*words.shape, toy.WORDS, requires_grad=True))][place]
    stage = PipelineStage(model, place, 2, run.device, *ends, group=run.mesh.get_group("pp"))
    schedule = ScheduleGPipe(stage, 1, lambda *pair: step.weigh(*toy.loss_and_tokens(*pair)), scale_grads=False)
    schedule.step(target=targets) if place else schedule.step(words)


def finish():
    fault("finish", run.step)
    record("finish", run.step, origin=run.origin)


for step in run.steps(options["steps"], finish=finish):
    with step:
        seen, rate = [], scheduler.get_last_lr()[0]
        for indices, words, targets in step:
            seen += [] if step.padding else indices.tolist()
            if (folder / f"slow-{run.rank}").exists():
                time.sleep(0.25)
            fault("forward", step.number)
            if pipelined:
                pass_through_pipeline(step, words, targets)
            else:
                step.backward(*toy.loss_and_tokens(model(words), targets))
            fault("backward", step.number)
        if not options.get("plain"):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        record("samples", step.number, epoch=step.epoch, indices=seen)
        fault("reduced", step.number)
        step.commit()
        me = psutil.Process()
        usage = {"memory": me.memory_info().rss, "threads": me.num_threads(), "descriptors": me.num_fds()}
        record(
            "commit", step.number, loss=step.loss, rate=float(rate), world=run.world_size, origin=run.origin, **usage
        )
        fault("committed", step.number)
        run._snapshots.wait()
        while not step.last and step.number >= int((folder / "limit").read_text()) and not run._member.notice:
            time.sleep(0.005)
