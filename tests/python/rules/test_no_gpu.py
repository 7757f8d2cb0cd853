"""GPU code where there is none. Each program gets a process in which any GPU is hidden."""

import sys

import pytest
import torch

from support import COMMAND, NO_GPU, launch, read_report

# Each prints what it prints on a GPU.
PROGRAMS = {
    "moves": (
        """
torch.cuda.set_device(0)
model, data = nn.Linear(2, 1, bias=False).cuda(), torch.ones(4, 2)
nn.init.ones_(model.weight)
for _ in range(2):
    batch = data.cuda(non_blocking=True)
    batch *= 2
    other = data.to("cuda:0", torch.float64)
    total = model(batch).sum() + torch.ones(1, device=torch.device("cuda")) + other.sum()
torch.cuda.synchronize()
print(total.item())
""",
        "25.0",
    ),
    "a device of the program's": (
        """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--device", default="cuda")
parser.add_argument("--gpu", default=0)
options = parser.parse_args()
x = torch.ones(2).to(options.device) + torch.ones(2).cuda(options.gpu)
with torch.cuda.device(options.gpu):
    print((x + torch.ones(2, device=f"cuda:{options.gpu}")).sum().item())
""",
        "6.0",
    ),
    "an option that is on by default": (
        """
import sys; wants_gpu = True
decay = 0.0
where = "cuda" if wants_gpu else "cpu"
print((torch.ones(1, device=where) + torch.ones(1).cuda() + decay).item())
""",
        "2.0",
    ),
    "legacy types": (
        """
Tensor = torch.cuda.FloatTensor
x = torch.cuda.LongTensor([1, 2]).type(Tensor) + Tensor(2).fill_(1)
print((x + torch.ones(2).long().type("torch.cuda.FloatTensor")).tolist())
""",
        "[3.0, 4.0]",
    ),
    "a default type": (
        "torch.set_default_tensor_type('torch.cuda.DoubleTensor')\n"
        "print(torch.tensor(torch.rand(1).item()).dtype)",
        "torch.float64",
    ),
    "pinning and generators": (
        """
host = torch.zeros(2)
pinned = host.pin_memory()
pinned += torch.ones(2, pin_memory=True)
generator = torch.Generator("cuda").manual_seed(0)
print(host.tolist(), torch.rand(3, device="cuda", generator=generator).shape[0])
""",
        "[0.0, 0.0] 3",
    ),
    "a handler for a full GPU": (
        """
model, done = nn.Linear(1, 1).cuda(), 0
def step():
    model(torch.ones(1).cuda())
for _ in range(3):
    try:
        torch.ones(1, device="cuda")
        step()
        done += 1
    except (AssertionError, RuntimeError):
        pass
print(done)
""",
        "3",
    ),
    "the best weights": (
        """
model = nn.Linear(1, 1, bias=False).cuda()
nn.init.ones_(model.weight)
best = {name: value.cpu() for name, value in model.state_dict().items()}
torch.cuda.synchronize(); first = model.weight.detach().cpu().numpy()
nn.init.zeros_(model.weight)
print(best["weight"].item(), first.item())
""",
        "1.0 1.0",
    ),
    "a checkpoint that moves its storages": (
        """
torch.save(torch.ones(1), "x.pt")
print(torch.load("x.pt", map_location=lambda storage, _: storage.cuda(0)).item())
""",
        "1.0",
    ),
    "a write far from its move": (
        """
options = {"device": "cuda"}
data, array = torch.tensor([-1.0]), np.array([-2.0])
clip = nn.ReLU(inplace=True)
clip(data.to(options["device"]))
clip(data.cuda())
clip(torch.as_tensor(array, device=options["device"]))
print(data.item(), array.item())
""",
        "-1.0 -2.0",
    ),
    "a write in a helper": (
        "def halve(x):\n    x /= 2\ndata = torch.ones(1)\nhalve(data.cuda())\nprint(data.item())",
        "1.0",
    ),
    "a number for a device, or None": (
        """
first, current = 0, None
x = torch.ones(1).to(first)
print((x + torch.ones(1).cuda(current)).item())
""",
        "2.0",
    ),
    "a mix with the program's own choice": (
        """
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
print(nn.Linear(2, 3).to(device)(torch.ones(2).cuda()).shape[0])
""",
        "3",
    ),
}


def faults_of(script):
    findings = read_report(script.path.with_name("report.json"))["findings"]
    return [finding for finding in findings if finding["severity"] != "advice"]


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_runs_on_the_cpu_with_one_warning_and_anywhere_after_its_patch(program, name):
    source, printed = PROGRAMS[name]
    if "Tensor" in source and not torch.version.cuda:
        pytest.skip("the simulator has the legacy types only with a CUDA build of torch")
    script = program(source)
    run = script.launch(**NO_GPU, DEVGUARD_REPORT="report.json")
    assert (run.returncode, run.stdout) == (0, printed + "\n"), run.stderr
    assert run.stderr.count("devguard: missing-device at") == 1
    assert {(f["rule"], f["action"]) for f in faults_of(script)} == {("missing-device", "migrated")}
    assert script.launch(**NO_GPU, DEVGUARD_MODE="strict").returncode == 1

    patching = launch([*COMMAND, "fix", "--write", "train.py"], script.path.parent, **NO_GPU)
    assert "verified on the CPU and the simulated GPU" in patching.stderr, patching.stderr
    assert script.launch(preload=False, **NO_GPU).stdout == printed + "\n"
    assert script.launch(DEVGUARD_MODE="strict").stdout == printed + "\n"


def test_a_probe_gets_its_error_also_after_a_repair(program):
    source = """
    torch.ones(1).cuda()
    def has_gpu():
        try:
            return torch.ones(1, device="cuda").item() == 1
        except (AssertionError, RuntimeError):
            return False
    try:
        print(torch.cuda.current_device())
    except (AssertionError, RuntimeError):
        print("none", has_gpu())
    """
    assert program(source).launch(**NO_GPU).stdout == "none False\n"


def test_what_the_cpu_cannot_stand_in_for_is_explained(program):
    run = program("torch.cuda.get_device_name()").launch(**NO_GPU)
    assert run.returncode == 1 and "The CPU cannot stand in here" in run.stderr


def test_a_plain_pickle_is_loaded_and_gets_no_map_location(program):
    source = """
    import pickle
    torch.serialization.location_tag = lambda storage: "cuda:0"
    print(pickle.loads(pickle.dumps(torch.ones(1))).item())
    """
    run = program(source).launch(**NO_GPU)
    assert run.stdout == "1.0\n" and "plain pickle" in run.stderr
    assert "Pass map_location" not in run.stderr


def test_the_patch_covers_other_files_and_branches_and_leaves_guarded_code(program):
    program("def build():\n    return nn.Linear(1, 1).cuda()\n", "model.py")
    program("DEVICE = 'cuda'\n", "settings.py", prelude="")
    script = program("""
        import sys, model, settings
        device = torch.device("cuda")
        x = torch.ones(1).to(settings.DEVICE)
        if len(sys.argv) > 1:
            print("resumed")
            x = x * torch.ones(1).cuda()
        torch.save(x, "x.pt")
        if len(sys.argv) > 1:
            x = torch.load("x.pt", map_location=lambda storage, _: storage.cuda())
        if torch.cuda.is_available():
            x = x.cuda()
        print(model.build()(x).to(device).shape[0])
        """)
    run = launch([*COMMAND, "fix", "--write", "train.py"], script.path.parent, **NO_GPU)
    assert run.returncode == 0, run.stderr
    text = script.path.read_text()
    assert "torch.ones(1).to(device)" in text and "x = x.cuda()" in text
    assert text.count("device = ") == 1
    resumed = launch([sys.executable, "train.py", "resume"], script.path.parent, **NO_GPU)
    assert resumed.stdout == "resumed\n1\n", resumed.stderr


def test_a_call_that_the_patch_cannot_judge_is_named(program):
    script = program("""
        import sys
        class Batch:
            def cuda(self):
                return torch.ones(1).cuda()
        print(torch.ones(1).cuda().item())
        if len(sys.argv) > 1:
            print("resumed")
            print(Batch().cuda())
        """)
    run = launch([*COMMAND, "fix", "train.py"], script.path.parent, **NO_GPU)
    assert "may still need a GPU" in run.stderr and "verified" not in run.stderr


def test_the_verdict_names_the_simulator_only_if_the_patch_ran_there(program):
    script = program("assert not torch.cuda.is_available()\nprint(torch.ones(1).cuda().item())")
    run = launch([*COMMAND, "fix", "train.py"], script.path.parent, **NO_GPU)
    assert "devguard: on the CPU, strict mode passes" in run.stderr, run.stderr


@pytest.mark.parametrize(
    ("source", "verdict"),
    [
        (
            "x = torch.zeros(1).cuda()\nold = x.cpu() if x.is_cuda else x\nx += 1\nprint(old.item())",
            "left missing-device",
        ),
        (
            "print(torch.rand(1, device='cuda').item() + torch.cuda.is_available())",
            "But the CPU's results differ from the GPU's: a number in line 1",
        ),
        (
            "print(torch.rand(1, device='cuda', generator=torch.Generator('cuda')).item())",
            "Not compared: the CPU's results with the GPU's, since the GPU's generator draws",
        ),
    ],
)
def test_a_port_with_other_results_than_the_gpus_is_not_verified(program, source, verdict):
    run = launch([*COMMAND, "fix", "train.py"], program(source).path.parent, **NO_GPU)
    assert verdict in run.stderr and "verified" not in run.stderr, run.stderr


def test_a_port_is_compared_with_the_gpu_on_the_cpus_random_numbers(program):
    script = program("""
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout()).cuda()
        result = model(torch.randn(4, 8, device="cuda"))
        result.sum().backward()
        print(model[0].weight.grad.sum().item(), result.detach().cpu().numpy().sum())
        """)
    run = launch([*COMMAND, "fix", "train.py"], script.path.parent, **NO_GPU)
    assert "verified on the CPU and the simulated GPU" in run.stderr, run.stderr


def test_the_original_runs_once_on_the_simulator(program):
    # The first patch mends the line that has failed, and the second the device of the option.
    script = program(PROGRAMS["a number for a device, or None"][0])
    run = launch([*COMMAND, "fix", "train.py"], script.path.parent, **NO_GPU)
    assert run.stderr.count("patched, on the simulated GPU") == 2, run.stderr
    assert run.stderr.count("as it is, on the simulated GPU") == 1
