"""Gloo ranks under `watch`, with DDP, `fully_shard` or tensor parallelism."""

import contextlib
import datetime
import sys
from unittest import mock

import torch
import torch.distributed as dist
from own_op import Gain
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import compare
from compare.dumps.watching import team
from compare.dumps.watching.flags import Flags
from compare.dumps.watching.team import Team


def with_ddp(rank, folder):
    """A fault in the backward of rank 1, and then one in the forward of both."""
    for gain, ranks, at in ((0.0, [1], 1), (-1.0, [0, 1], 0)):
        model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), Gain()))
        optimizer = torch.optim.SGD(model.parameters())
        with compare.watch(model, folder, optimizer):
            for step in range(3):
                if step == at and rank in ranks:
                    model.module[2].gain.data.fill_(gain)
                with model.no_sync():
                    model(torch.randn(3, 4)).square().sum().backward()
                model(torch.randn(3, 4)).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()


class Trap(nn.Module):
    """The fault comes with the batch, so a rerun shows it however late that is."""

    def forward(self, x, fault):
        if fault == "backward":
            return x + (0 * x).sqrt()
        return x * {None: 1.0, "forward": torch.nan, "jump": 1e3}[fault]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.trap, self.down = nn.Linear(6, 8), Trap(), nn.Linear(8, 6)

    def forward(self, x, fault=None):
        return x + self.down(self.trap(self.up(x).tanh(), fault))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.dropout, self.head = nn.ModuleList([Block(), Block()]), nn.Dropout(0.1), nn.Linear(6, 3)

    def forward(self, x, labels, fault=None):
        return nn.functional.cross_entropy(self.head(self.blocks[1](self.dropout(self.blocks[0](x)), fault)), labels)


def shard(model, mesh):
    """The mesh's dimensions are named "tp", "fsdp" and "copies"."""
    names = mesh.mesh_dim_names
    for block in model.blocks:
        if "tp" in names:
            parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if "fsdp" in names:
        for unit in (*model.blocks, model):
            fully_shard(unit, mesh=mesh[tuple(name for name in names if name != "tp")])


def whole(model):
    return {name: (p.full_tensor() if isinstance(p, DTensor) else p).clone() for name, p in model.named_parameters()}


def run(mesh, folder, events, steps=5, watching=True, with_optimizer=True, **options):
    """Train, with `events[step]` on the last rank. A step with a NaN is skipped, unless it is the last event."""
    torch.manual_seed(0)
    model, is_last, before = Net(), dist.get_rank() == mesh.size() - 1, {}
    if not with_optimizer:  # The watch may begin before the model is sharded.
        watch = compare.watch(model, folder, **options)
    shard(model, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    if with_optimizer:
        watch = compare.watch(model, folder, optimizer, **options)
    data_ranks = [mesh.get_local_rank(name) for name in mesh.mesh_dim_names if name != "tp"]
    torch.manual_seed(hash(tuple(data_ranks)) % 1000)
    with watch if watching else contextlib.nullcontext():
        for step in range(steps):
            event = events.get(step)
            labels = torch.full((16,), -100) if event == "no labels" else torch.randint(3, (16,))
            if event:
                before[step] = whole(model)
            if event == "weight" and is_last:
                model.blocks[1].down.weight.to_local().data[0, 0] = torch.nan
            if event == "step":
                optimizer.param_groups[0]["lr"] = torch.inf
            for micro_batch in range(2):
                if "fsdp" in mesh.mesh_dim_names:
                    model.set_requires_gradient_sync(micro_batch == 1)
                fault = event if is_last and micro_batch == 0 and event in ("forward", "backward", "jump") else None
                loss = model(torch.randn(16, 6), labels, fault)
                if event == "dump in the forward" and watching and micro_batch == 1:
                    watch.dump()
                loss.backward()
            if event in ("forward", "backward") and step < max(events):
                optimizer.zero_grad()
            optimizer.step()
            optimizer.zero_grad()
            if event == "dump" and watching:
                watch.dump()
            with torch.no_grad():
                model.eval()(torch.ones(2, 6), torch.ones(2).long())
                model.train()
        for unit in model.modules():
            getattr(unit, "reshard", int)()
    return watch, whole(model), before


def said(watch):
    return [(found.cause, found.module, found.phase, found.step, found.rank) for found in watch.findings]


def check_layout(mesh, folder, every_module):
    last = mesh.size() - 1
    events = {1: "no labels", 2: "dump", 3: "dump in the forward", 12: "jump", 13: "backward", 15: "forward", 16: None}
    watch, trained, before = run(mesh, folder, events, 17, every_module=every_module, max_dumps=5)
    assert said(watch) == [
        ("ignored_labels", "", "forward", 1, 0),
        ("by_hand", "", "forward", 2, 0),
        ("by_hand", "", "forward", 3, 0),
        ("jump", "blocks.1.trap", "forward", 12, last),
        ("not_finite", "blocks.1.trap", "backward", 13, last),
        ("not_finite", "blocks.1.trap", "forward", 15, last),
    ], said(watch)
    assert watch.found == watch.findings[4] and all(x.isfinite().all() for x in trained.values())
    torch.testing.assert_close(trained, run(mesh, folder, events, 17, watching=False)[1], rtol=0, atol=0)
    for found in watch.findings[1:4]:
        saved = torch.load(found.path)["module_state"]
        torch.testing.assert_close(saved, before[found.step], rtol=0, atol=0)

    # The other ranks get the NaN inside the same module. It spoils the parameters, and nothing more is reported.
    watch, _, _ = run(mesh, folder, {2: "weight"}, every_module=every_module)
    assert said(watch) == [("not_finite", "blocks.1.down", "forward", 2, last)], said(watch)
    width = 8 // mesh["tp"].size() if "tp" in mesh.mesh_dim_names else 8
    assert torch.load(watch.found.path)["module_state"]["weight"].shape == (6, width)
    watch, _, _ = run(mesh, folder, {2: "backward"}, every_module=every_module)
    assert said(watch) == [("not_finite", "blocks.1.trap", "backward", 2, last)], said(watch)
    watch, _, _ = run(mesh, folder, {2: "step"}, every_module=every_module)
    assert said(watch) == [("not_finite", "blocks.0.up", "step", 2, 0)], said(watch)


def late_flags():
    """As on a GPU that lags behind, so that a rerun comes after the step. The ranks' flags arrive at other times."""
    stack = contextlib.ExitStack()
    stack.enter_context(mock.patch.object(Team, "lags", True))
    stack.enter_context(mock.patch.object(Flags, "is_ready", lambda flags: dist.get_rank() == 0))
    return stack


def sharded(rank, folder):
    for name in ("fsdp", "tp"):
        mesh = dist.init_device_mesh("cpu", (2,), mesh_dim_names=(name,))
        with late_flags():
            check_layout(mesh, f"{folder}/{name}", every_module=False)
        for options in ({}, {"with_optimizer": False}, {"max_copy_gib": 0}):
            watch, _, _ = run(mesh, f"{folder}/{name}", {1: "forward"}, 3, **options)
            assert said(watch)[0][:3] == ("not_finite", "blocks.1.trap", "forward") and watch.found.rank == 1
            assert len(watch.findings) == 1, said(watch)

    with mock.patch.object(team, "PATIENCE_SECONDS", 0.2):  # A rank that watches alone must not wait for the other.
        watch, _, _ = run(mesh, f"{folder}/alone", {1: "forward"}, 3, watching=rank == 1)
    assert said(watch) == [("not_finite", "blocks.1.trap", "forward", 1, 1)] * rank


def on_two_dimensions(rank, folder):
    for names in (("fsdp", "tp"), ("copies", "fsdp")):
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
        check_layout(mesh, f"{folder}/{names[0]}", every_module=None)
        with late_flags():
            check_layout(mesh, f"{folder}/{names[0]}", every_module=False)


def a_transformer(rank, folder):
    """Llama as people shard it: with tied weights, mixed precision and checkpointing."""
    import transformers

    mesh, policy = dist.init_device_mesh("cpu", (2,)), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, use_cache=False, tie_word_embeddings=True, **sizes)
    for layout, reentrant in (("fsdp", False), ("fsdp", True), ("tp", False)):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(config)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.model.layers[1].mlp.act_fn = gain = Gain()
        for layer in model.model.layers:
            if layout == "fsdp":
                fully_shard(layer, mesh=mesh, mp_policy=policy, ignored_params={gain.gain})
            else:
                plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
                parallelize_module(layer.mlp, mesh, plan)
        if layout == "fsdp":
            fully_shard(model, mesh=mesh, mp_policy=policy, ignored_params={gain.gain})
            gain.bfloat16()
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        with late_flags(), compare.watch(model, f"{folder}/{layout}", optimizer, every_module=False) as watch:
            for step in range(5):
                if step == 2 and rank == 1:
                    gain.gain.data.fill_(0)
                model(input_ids=(tokens := torch.randint(50, (2, 8))), labels=tokens).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        assert said(watch) == [("not_finite", "model.layers.1.mlp.act_fn", "backward", 2, 1)], (layout, said(watch))


def train(rank, folder, how="with_ddp", count=2):
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), int(count), rank)
    globals()[how](rank, folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, sys.argv[1:], int((sys.argv[3:] or [2])[0]), start_method="fork")
