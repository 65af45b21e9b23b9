"""The one model that every contender of the recovery benchmark trains, and each contender's loop around it.

    python recovery_worker.py LOOP LAYOUT BLOCKS FOLDER

Each committed step adds a line to FOLDER/steps. A loop imports only what it needs, since imports are restart time.
"""

import itertools
import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WIDTH, MICRO_BATCH, BATCH = 512, 16, 48
SAVED_STEP = 3
TURN_STEPS = 5


class Block(nn.Module):
    """A million parameters."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x):
        return x + self.layers(x)


class Contender:
    def __init__(self, layout, blocks, folder):
        self.layout, self.blocks, self.folder = layout, int(blocks), Path(folder)
        torch.manual_seed(0)
        self.data = TensorDataset(torch.randn(4800, WIDTH), torch.randn(4800, WIDTH))
        self.steps = (self.folder / "steps").open("a", buffering=1)

    def committed(self, step, workers):
        self.steps.write(f"{time.time()} {step} {workers}\n")

    def report(self, **figures):
        (self.folder / f"figures-{dist.get_rank()}").write_text(json.dumps(figures))

    def model(self):
        return nn.Sequential(*(Block() for _ in range(self.blocks)))

    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def plain_loop(self, batch):
        """What one writes without a library. Returns the model, the optimizer and an iterator that takes steps."""
        model = self.model()
        if self.layout == "ddp":
            model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, init_sync=False)
        else:
            from torch.distributed.fsdp import fully_shard

            mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
            for module in (*model, model):
                fully_shard(module, mesh=mesh)
        optimizer = self.optimizer(model)
        loader = DataLoader(self.data, batch // dist.get_world_size(), sampler=DistributedSampler(self.data))

        def steps():
            while True:
                for x, y in loader:
                    mse_loss(model(x), y).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    yield

        return model, optimizer, steps()

    def library_loop(self, batch, **options):
        """Yields the run after each commit."""
        from oarlock_workers.training import Run, fsdp

        model = self.model()
        layout = fsdp(Block) if self.layout == "fsdp" else None
        optimizer = self.optimizer(model)
        run = Run(model, optimizer, self.data, batch_size=batch, micro_batch_size=MICRO_BATCH, layout=layout, **options)
        for step in run.steps(10**9):
            with step:
                for x, y in step:
                    step.backward(mse_loss(model(x), y))
                step.commit()
            if step.committed:
                yield run

    def oarlock(self):
        for run in self.library_loop(BATCH):
            self.committed(run.step, run.world_size)

    def restarted(self):
        """Saves once, so no save slows it down, and again when told to stop. Resumes from the newest."""
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

        dist.init_process_group("gloo")
        model, optimizer, steps = self.plain_loop(BATCH)
        saved, done = self.folder / "checkpoint", 0

        def state(step):
            return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True), step=step)

        if (saved / ".metadata").exists():
            dcp.load(found := state(0), checkpoint_id=saved)
            set_state_dict(model, optimizer, model_state_dict=found["model"], optim_state_dict=found["optimizer"])
            done = found["step"]
        stop = done + int(os.environ.get("STOP_AFTER", 10**9))
        for step, _ in enumerate(steps, done + 1):
            self.committed(step, dist.get_world_size())
            if step in (SAVED_STEP, stop):
                dcp.save(state(step), storage_writer=dcp.FileSystemWriter(saved, sync_files=False))
            if step == stop:
                os._exit(0)

    def torchft(self):
        from torchft import Manager, ProcessGroupGloo

        model = self.model()
        optimizer = self.optimizer(model)
        weights = list(model.parameters())
        flat = torch.zeros(sum(weight.numel() for weight in weights))
        for weight, part in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
            weight.grad = part.view_as(weight)
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        manager = Manager(
            ProcessGroupGloo(timeout=timedelta(seconds=5)),
            load_state_dict=lambda state: (model.load_state_dict(state[0]), optimizer.load_state_dict(state[1])),
            state_dict=lambda: (model.state_dict(), optimizer.state_dict()),
            min_replica_size=2,
            rank=0,
            world_size=1,
            store_addr="127.0.0.1",
            store_port=store.port,
            hostname="127.0.0.1",
            replica_id=os.environ["WORKER"],
            init_sync=False,
        )
        workers = 3
        while True:
            manager.start_quorum()
            flat.zero_()
            x, y = self.data[torch.randint(len(self.data), (BATCH // workers,))]
            mse_loss(model(x), y).backward()
            manager.allreduce(flat).wait()
            if manager.should_commit():
                optimizer.step()
                workers = manager.num_participants()
                self.committed(manager.current_step(), workers)

    def overhead(self):
        """The two loops take turns in the same processes, so that whatever else the machine does hits both."""
        batch = MICRO_BATCH * int(os.environ["WORLD_SIZE"])
        library = self.library_loop(batch)
        next(library)
        loops = {"oarlock": library, "plain": self.plain_loop(batch)[2]}
        seconds = {name: [] for name in loops}
        for _ in range(int(os.environ["TURNS"]) + 1):
            for name, loop in loops.items():
                dist.barrier()
                began = time.perf_counter()
                list(itertools.islice(loop, TURN_STEPS))
                seconds[name].append((time.perf_counter() - began) / TURN_STEPS)
        self.report(**{name: each[1:] for name, each in seconds.items()})

    def checkpoint(self):
        """How long each call keeps the loop from its next step. Each save ends before the next begins."""
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
        from torch.distributed.checkpoint.state_dict import get_state_dict

        run = next(library := self.library_loop(BATCH, checkpoint=self.folder / "oarlock", checkpoint_every=10**9))
        next(library)
        model, optimizer, steps = self.plain_loop(BATCH)
        next(steps)
        for_gpus = ("use_pinned_memory", "use_shared_memory", "use_async_staging", "use_non_blocking_copy")
        reusing = DefaultStager(StagingOptions(**dict.fromkeys(for_gpus, False)))

        def ours():
            run._saver.start(run._group)
            return lambda: run._saver.finish(run._group)

        def theirs(**where):
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            return dcp.async_save(state, **where).result

        saves = {
            "oarlock": ours,
            "async_save": lambda: theirs(checkpoint_id=self.folder / "default"),
            "async_save_reusing": lambda: theirs(checkpoint_id=self.folder / "reusing", async_stager=reusing),
        }
        seconds = {name: [] for name in saves}
        for _ in range(int(os.environ["TURNS"]) + 1):
            for name, save in saves.items():
                dist.barrier()
                began = time.perf_counter()
                finish = save()
                seconds[name].append(time.perf_counter() - began)
                finish()
        self.report(**{name: each[1:] for name, each in seconds.items()})


if __name__ == "__main__":
    getattr(Contender(*sys.argv[2:]), sys.argv[1])()
