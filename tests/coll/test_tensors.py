"""PyTorch's tensors in collectives."""

import pytest
import torch
from support import jobs
from support.stage import Flag


def test_a_model_is_averaged_in_place_and_autograd_sees_it(cleanup):
    def check(group):
        torch.set_num_threads(1)
        model = torch.nn.Linear(3, 2).to(torch.bfloat16)
        torch.nn.init.constant_(model.weight, 2 * group.rank)
        loss = (model.weight * model.weight).sum()
        group.allreduce(dict(model.named_parameters()), "avg")
        assert (model.weight == 1).all()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        share = group.reduce_scatter(torch.arange(8).reshape(2, 4).T, torch.empty(2, 2).long())
        assert share.tolist() == [[[0, 8], [2, 10]], [[4, 12], [6, 14]]][group.rank]

    jobs.run(cleanup, 2, check)


def test_a_tensor_whose_memory_is_freed_under_a_posted_call_is_not_written(cleanup):
    freed = Flag()

    def check(group):
        tensor = torch.zeros(1 << 20)
        if group.rank == 1:
            freed.wait()
            with pytest.raises(EOFError, match="rank 0 gave up"):
                group.allreduce(tensor)
            return
        request = group.iallreduce(tensor)
        tensor.untyped_storage().resize_(0)
        freed.set()
        with pytest.raises(ValueError, match="moved or freed"):
            request.wait()

    jobs.run(cleanup, 2, check)
