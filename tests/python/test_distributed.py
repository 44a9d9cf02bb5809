"""DistributedDataParallel. Under torchrun this file is the worker."""

import copy
import sys

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import sparsevox.pytorch as sp
from support import make_network, make_random_input, run_python
from training_support import Program, compile_with_reference, get_gradients, make_frame


def test_two_ranks_match_single_process_gradients(device):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    assert run_python(*launch, "--local-addr=127.0.0.1", __file__, device, GLOO_SOCKET_IFNAME="lo").count("passed") == 2


def check_compiled_model(device):
    x, model = make_random_input(device, dtype=torch.float64), make_network().to(device, torch.float64)
    modules = [DistributedDataParallel(each) for each in (copy.deepcopy(model), sp.compile(model, x))]
    optimizers = [torch.optim.SGD(module.parameters(), 1e-3) for module in modules]
    for rows in (100, 0, 60):  # rank 1 has one frame without rows
        x = make_random_input(device, rows=rows if torch.distributed.get_rank() else 80, dtype=torch.float64)
        for module, optimizer in zip(modules, optimizers, strict=True):
            with module.no_sync():
                module(x).features.sum().backward()
            module(x).features.square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert_close(*(module.state_dict() for module in modules))
    synchronized = torch.nn.SyncBatchNorm.convert_sync_batchnorm(modules[1].module)
    with pytest.raises(NotImplementedError, match=r"SyncBatchNorm '0\.1' spans 2 ranks"):
        synchronized(x)
    assert_close(synchronized.eval()(x).features, modules[0].module.eval()(x).features)


def check_unused_compiled_results(device):
    model = Program(
        lambda m, x: [head(x.features) for head in m.heads], heads=nn.ModuleList(nn.Linear(5, 3) for _ in range(3))
    )
    x, pair = make_frame(device), compile_with_reference(model, device)
    modules = [DistributedDataParallel(each, find_unused_parameters=True) for each in pair]
    for module in modules * 2:  # no rank uses the last head
        module(x)[torch.distributed.get_rank()].sum().backward()
    assert_close(*map(get_gradients, modules))


def run_worker(device):
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    # Stored statistics, since a batch norm's own would differ between the ranks.
    reference = make_network().to(device, torch.float64).eval()
    distributed_model = DistributedDataParallel(copy.deepcopy(reference))
    for sample_count in (2, 1, 2):  # with one sample, rank 1 has no rows
        x = make_random_input(device, batch=sample_count, dtype=torch.float64)
        x.batch_size = 2
        local_batch = x.select_by_index(x.indices[:, 0] == torch.distributed.get_rank())
        for model, batch, loss_scale in ((reference, x, 0.5), (distributed_model, local_batch, 1)):
            model.zero_grad()
            (model(batch).features.square().sum() * loss_scale).backward()
        assert_close(
            [each.grad for each in distributed_model.parameters()], [each.grad for each in reference.parameters()]
        )
    x = make_random_input(device, rows=100 + torch.distributed.get_rank(), dtype=torch.float64)
    for model in (reference.train(), distributed_model.train()):  # now with each rank's own statistics
        model.zero_grad()
        model(x).features.square().sum().backward()
    for local, reduced in zip(reference.parameters(), distributed_model.parameters(), strict=True):
        torch.distributed.all_reduce(local.grad)
        assert_close(reduced.grad, local.grad / 2)
    check_compiled_model(device)
    check_unused_compiled_results(device)
    print("passed")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    run_worker(sys.argv[1])
