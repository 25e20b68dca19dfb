import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from benchmarks import meter
from benchmarks.model import LanguageModel, Shape
from recut import apply, plans, verify
from recut.dumps.load import load, survey
from recut.offline.replan import replan
from recut.offline.trace import Machine, trace
from recut.options import parse_options
from tests.distributed.ranks import in_processes
from tests.offline.support import answer, recut, refusal
from tests.support import Residual, Stack, compiled, routed

EAGER = ("--option", "compiler=eager")
SMALL = Shape(blocks=2, width=64, heads=2, experts=4, top_k=2, vocab=64, batch=4, seq=128)


@pytest.fixture(autouse=True)
def own_search_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def dense(batch=4, seq=8):
    return Stack(Residual, 2), torch.randn(batch, seq, 16)


def only_dump(folder):
    (entry,) = survey(folder)
    return load(entry.path)


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_a_trace_gives_the_dump_that_a_run_gives(tmp_path, compiler):
    model, x = dense()
    with pytest.raises(RuntimeError, match="no plan fits"):  # so that no kernel is built
        compiled(model, {"budget": 1, "dump": tmp_path / "ran"}, compiler)(x)
    torch.compiler.reset()
    flags = f"--device cpu --static --budget 1 --option compiler={compiler}".split()
    recut("trace", f"{__name__}:dense", *flags, "-o", tmp_path / "traced", status=1)
    assert only_dump(tmp_path / "traced") == only_dump(tmp_path / "ran")
    assert "is a fixed number" in refusal("plan", tmp_path / "traced", "--batch", 8)


def set_up():
    model, x = dense()
    return apply(model, policy="per_block", in_flight=2), x


def test_a_set_up_model_is_traced_with_its_regions_which_another_policy_replaces(tmp_path):
    for build in ("set_up", "dense"):
        recut("trace", f"{__name__}:{build}", "--static", *EAGER, "-o", tmp_path / build)
    found = answer("plan", tmp_path / "set_up")
    assert (found["policy"], found["in_flight"], found["regions"][0]["count"]) == (["per_block"], 2, 2)
    for question in (("--policy", "none"), ("--budget", "1MiB")):
        marked, plain = (answer("plan", tmp_path / b, *question, "--in-flight", 1) for b in ("set_up", "dense"))
        assert marked == plain


def test_other_sizes_give_the_peak_that_a_run_at_those_sizes_plans(tmp_path):
    recut("trace", f"{__file__}:dense", "--device", "cpu", "--policy", "per_block", *EAGER, "-o", tmp_path)
    model, x = dense(batch=6, seq=40)
    compiled(model, {"policy": "per_block"})(x)
    assert answer("plan", tmp_path, "--batch", 6, "--seq", 40)["peak_bytes"] == plans(model)[0].peak_bytes


def enormous():
    shape = Shape(blocks=2, width=1 << 16, heads=512, experts=512, batch=2, seq=1 << 14)
    with torch.device("meta"):
        model = LanguageModel(shape, dist.group.WORLD).to(torch.bfloat16)
    tokens = torch.randint(shape.vocab, (shape.batch, shape.seq), device="cuda")
    return model, {"tokens": tokens, "targets": tokens.clone()}


def test_terabytes_are_traced_for_ranks_and_a_gpu_that_are_not_there(tmp_path):
    recut("trace", f"{__name__}:enormous", "--world-size", 2, "--rank", 1, "--static", *EAGER, "-o", tmp_path)
    found, graph = answer("inspect", tmp_path), only_dump(tmp_path).graph
    expert_bytes = 256 * 3 * (1 << 32) * 2
    assert found["peak_bytes"] > expert_bytes and found["rank"] == 1 and found["hardware"] != "cpu"
    assert len(found["transport"]) == 3 and not dist.is_initialized()
    assert not any(value.shape[-2:] == (1 << 14, 1 << 14) for value in graph.values)  # attention stayed fused


def test_exchanged_rows_are_not_saved_for_their_count():
    """The model only permutes the rows that arrive, and a permutation's derivative needs only their number."""
    options, machine = parse_options({"compiler": "eager"}), Machine("cpu", world_size=2)
    dump = trace(lambda: routed(SMALL, dist.group.WORLD), options, machine, False, print)
    assert [it for it in dump.plan.saved if "all_to_all" in it.op and it.bytes > 1024] == []


def as_training_scripts_build():
    mesh = init_device_mesh("cuda", (2, 4), mesh_dim_names=("dp", "ep"))
    rates = [rate.item() for rate in torch.linspace(0, 0.5, mesh["dp"].size())]
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("meta"):
        embed, head = nn.Embedding(1 << 24, 1 << 12), nn.Linear(1 << 12, 1 << 24, bias=False)
        model = nn.Sequential(embed, nn.LayerNorm(1 << 12), *map(nn.Dropout, rates), head)
    model.to_empty(device="cuda")
    head.weight = embed.weight
    for parameter in model.parameters():
        nn.init.trunc_normal_(parameter)
    return model.to(0).half().cuda(), torch.arange(6).view(2, 3).cuda()


def test_meshes_initialisers_and_meta_tensors_work_as_in_a_training_script(tmp_path):
    recut("trace", f"{__name__}:as_training_scripts_build", "--world-size", 8, "--static", *EAGER, "-o", tmp_path)
    graph = only_dump(tmp_path).graph
    assert sum(graph.values[value].bytes for value in graph.gradients) == 2 * ((1 << 36) + 2 * (1 << 12))
    assert torch.get_default_dtype() is torch.float32


class Calling(nn.Linear):
    def __init__(self, then):
        super().__init__(4, 4)
        self.then = then

    def forward(self, x):
        return self.then(super().forward(x))


def calling(then):
    return lambda: (Calling(then), torch.randn(2, 2, 3, 4))


breaking = calling(lambda x: print(x) or x)
detached = calling(lambda x: x.detach())
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="nothing stands in for a GPU that is there")


def reading():
    return torch.randn(1 << 20).sum().item()


def model_alone():
    return Residual()


@pytest.mark.parametrize(
    ("arguments", "causes"),
    [
        ("tests.support", ["module:function"]),
        ("no_such_module:build", ["cannot import no_such_module", "No module named"]),
        ("absent.py:build", ["cannot import absent.py", "No such file"]),
        ("{}:absent", ["has no function 'absent'"]),
        ("{}:model_alone", ["returned a Residual", "Return the model and its inputs"]),
        ("{}:reading", ["cannot build the model on fake tensors", "test_trace.py:"]),
        ("{}:breaking", ["cannot trace the model as one graph", "test_trace.py:"]),
        ("{}:detached --option compiler=eager", ["has no backward"]),
        ("{}:dense --static --policy attention --option compiler=eager", ["matches nothing"]),
        ("{}:dense --device h100", ["--hardware names the GPU"]),
        ("{}:dense --rank 2", ["has no rank 2"]),
    ],
)
def test_what_cannot_be_traced_is_refused_with_its_cause(tmp_path, arguments, causes):
    line = refusal("trace", *arguments.format(__name__).split(), "-o", tmp_path)
    assert all(cause in line for cause in causes), line
    assert not list(tmp_path.iterdir()) and not dist.is_initialized()


def on_the_gpu(x):
    with torch.autocast("cuda", torch.bfloat16):
        x = (x @ torch.ones(4, 64, device="cuda")).softmax(-1) if x.is_cuda and torch.cuda.is_available() else x.tanh()
        masked = nn.functional.scaled_dot_product_attention(x, x, x[..., :32], dropout_p=0.1)
        return nn.functional.scaled_dot_product_attention(masked, masked, masked, dropout_p=0.1, is_causal=True)


@without_gpu
@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_autocast_attention_and_tests_of_the_device_are_traced_as_on_a_gpu(compiler):
    graph = trace(calling(on_the_gpu), parse_options({"compiler": compiler}), Machine(), False, print).graph
    forward = {op.target.removeprefix("aten::"): op for op in graph.ops if not op.backward}
    assert {"_scaled_dot_product_efficient_attention", "_scaled_dot_product_flash_attention"} <= forward.keys()
    assert "tanh" not in forward and graph.values[forward["mm"].outputs[0]].dtype == "bfloat16"
    assert graph.caching_allocator and any(op.scratch_bytes for op in graph.ops)
    assert not torch.cuda.is_available() and not torch.accelerator.is_available()
    assert (torch.accelerator.current_accelerator() is not None) == torch.backends.cuda.is_built()


def out_of_reach():
    offset = torch.ones(4)
    return calling(lambda x: x + offset)()


def with_a_dtensor():
    model, x = calling(lambda x: x)()
    mesh = init_device_mesh("cuda", (2,))
    model.scale = nn.Parameter(DTensor.from_local(torch.ones(4), mesh, [Shard(0)]))
    model.then = lambda x: x * model.scale.to_local()
    return model, x


@without_gpu
@pytest.mark.parametrize("build", ["out_of_reach", "with_a_dtensor"])
def test_tensors_that_are_not_plain_weights_are_traced_on_the_gpu_too(tmp_path, build):
    recut("trace", f"{__name__}:{build}", *EAGER, "--world-size", 2, "-o", tmp_path)
    assert only_dump(tmp_path).graph.caching_allocator


def test_a_pytorch_that_cannot_stand_in_for_a_gpu_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("recut.offline.trace.can_fake_gpu", lambda: False)
    assert "cannot stand in for a GPU" in refusal("fit", f"{__name__}:dense", "--gpu", "h100")


class Head(nn.Linear):
    def forward(self, x, labels):
        logits = super().forward(x).flatten(0, 1)
        return {"loss": nn.functional.cross_entropy(logits, labels.flatten()), "logits": logits}


def head():
    return Head(16, 4096), (torch.randn(2, 512, 16), torch.zeros(2, 512, dtype=torch.long))


def test_the_flags_for_rewrites(tmp_path):
    flags = ["--static", "--outputs", "loss", "--accumulate", "--rewrites", "tile_loss", "--budget", "min"]
    recut("trace", f"{__name__}:head", *flags, *EAGER, "-o", tmp_path / "dumps")
    assert {name for name, _, _ in only_dump(tmp_path / "dumps").plan.rewrites} == {"tile_loss", "accumulate"}
    tiled, whole = (answer("plan", tmp_path / "dumps", "--rewrites", name)["peak_bytes"] for name in ("auto", "none"))
    assert tiled < 1024 * 4096 * 4 < whole
    for name in ("auto", "none"):
        recut("report", tmp_path / "dumps", "--rewrites", name, "-o", tmp_path / f"{name}.dot")
    assert (tmp_path / "auto.dot").read_text() != (tmp_path / "none.dot").read_text()
    assert "outputs names 'los'" in refusal("trace", f"{__name__}:head", "--outputs", "los", "-o", tmp_path)
    assert "cannot change once" in refusal("plan", tmp_path / "dumps", "--option", "accumulate=false")


def one_rank(folder):
    model, inputs = routed(SMALL, dist.group.WORLD, seed=dist.get_rank())
    model(*inputs)
    dist.all_reduce(rows := model.blocks[1].ffn.router.load.view(2, -1).sum(1))
    options = {"policy": "per_block", "compiler": "eager", "imbalance": (2 * rows.max() / rows.sum()).item()}
    call = compiled(model, {**options, "dump": folder})
    run = meter.Run(model, lambda: call(*inputs))
    run.step()
    return plans(model)[0], meter.peak_bytes(run), verify(model, inputs, **options)


def test_real_ranks_dump_the_plan_that_ran_and_its_peak_is_the_measured_one(tmp_path):
    results = in_processes(one_rank, str(tmp_path), timeout=200)
    for entry, (ran, measured, verified) in zip(survey(tmp_path), results, strict=True):
        assert replan(load(entry.path), {}).plan == ran
        assert ran.peak_bytes == pytest.approx(measured, rel=0.05)
        assert verified.routes == 5
    recut("diff", tmp_path)


class Gated(nn.Module):
    """A product runs between the activation and its reader, so forward writes the activation out."""

    def __init__(self, activation):
        super().__init__()
        self.gate, self.up, self.activation = nn.Linear(64, 256), nn.Linear(64, 256), activation

    def forward(self, x):
        return (self.activation(self.gate(x)) * self.up(x)).sum()


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.GELU(), nn.GELU("tanh")], ids=str)
def test_with_no_options_an_activation_is_not_saved_beside_its_input(activation):
    def build():
        return Gated(activation), torch.randn(1024, 64)

    plan = trace(build, parse_options({}), Machine("cpu", 1, 0), False, print).plan
    assert plan.saved_bytes == 2 * 1024 * 256 * 4
